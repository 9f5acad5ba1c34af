"""Typed access to config.json, where every complaint names the setting."""

import math
from collections.abc import Iterable, Mapping
from typing import Any

from infire_jax.errors import CheckpointError


class Settings:
    """A config's values. A key that is null counts as absent, and a default of None makes a key required."""

    def __init__(self, values: Mapping[str, Any], prefix: str = "", file: str = "config.json") -> None:
        self.values, self.prefix, self.file = values, prefix, file

    def get(self, key: str, default: Any = None) -> Any:
        return default if self.values.get(key) is None else self.values[key]

    def over(self, defaults: Mapping[str, Any]) -> "Settings":
        """These settings, with defaults for the keys that are not there at all. A null one stays null."""
        return Settings({**defaults, **self.values}, self.prefix, self.file)

    def changed(self, **values: Any) -> "Settings":
        return Settings({**self.values, **values}, self.prefix, self.file)

    def filled(self, **defaults: Any) -> "Settings":
        """These settings, with defaults for the keys that are absent or null."""
        return self.changed(**{key: self.get(key, default) for key, default in defaults.items()})

    def count(self, key: str, default: int | None = None, least: int = 1) -> int:
        value = self.get(key, default)
        if type(value) not in (int, float) or not least <= value < 2**31 or value != int(value):
            raise self.invalid(key, f"a whole number of at least {least}")
        return int(value)

    def positive(self, key: str, default: float | None = None) -> float:
        value = self.get(key, default)
        if type(value) not in (int, float) or not 0 < value < math.inf:
            raise self.invalid(key, "a positive number")
        return float(value)

    def flag(self, key: str, default: bool = False) -> bool:
        if self.get(key, default) not in (True, False):
            raise self.invalid(key, "true or false")
        return bool(self.get(key, default))

    def table(self, key: str) -> "Settings":
        if not isinstance(self.get(key, {}), dict):
            raise self.invalid(key, "an object")
        return Settings(self.get(key, {}), f"{self.prefix}{key}.", self.file)

    def only(self, key: str, *implemented: Any) -> Any:
        """The value, which must be an implemented one. The first is the default."""
        value = self.get(key, implemented[0])
        if value not in implemented:
            raise self.unimplemented(key, f"choose from {', '.join(map(str, implemented))}")
        return value

    def by_layer(self, key: str, default: list[Any], *implemented: Any) -> list[Any]:
        values = self.get(key) or default
        if not isinstance(values, list) or len(values) != len(default):
            raise self.invalid(key, f"a list with an entry for each of the {len(default)} layers")
        if any(value not in implemented for value in values):
            raise self.unimplemented(key, f"choose from {', '.join(map(str, implemented))}")
        return values

    def layers(self, key: str, default: Iterable[int]) -> frozenset[int]:
        values = self.get(key, list(default))
        if not isinstance(values, list) or any(type(value) is not int for value in values):
            raise self.invalid(key, "a list of layers")
        return frozenset(values)

    def invalid(self, key: str, expected: str) -> CheckpointError:
        found = "is missing" if self.get(key) is None else f"is {self.values[key]!r:.80}"
        return CheckpointError(f"{self.file}: {self.prefix}{key} {found}; it must be {expected}")

    def unimplemented(self, key: str, advice: str) -> CheckpointError:
        return CheckpointError(
            f"{self.file}: {self.prefix}{key} is {self.get(key)!r:.80}, which is not implemented; {advice}"
        )
