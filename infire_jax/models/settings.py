"""Typed access to config.json, where every complaint names the setting."""

import math
from collections.abc import Mapping
from typing import Any

from infire_jax.errors import CheckpointError


class Settings:
    """A key that is null counts as absent. A default of None makes a key required."""

    def __init__(self, values: Mapping[str, Any], prefix: str = "") -> None:
        self.values, self.prefix = values, prefix

    def get(self, key: str, default: Any = None) -> Any:
        return default if self.values.get(key) is None else self.values[key]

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
        return Settings(self.get(key, {}), f"{self.prefix}{key}.")

    def only(self, key: str, *implemented: Any) -> Any:
        """The value, which must be an implemented one. The first is the default."""
        value = self.get(key, implemented[0])
        if value not in implemented:
            raise self.unimplemented(key, f"choose from {', '.join(map(str, implemented))}")
        return value

    def invalid(self, key: str, expected: str) -> CheckpointError:
        found = "is missing" if self.get(key) is None else f"is {self.values[key]!r:.80}"
        return CheckpointError(f"config.json: {self.prefix}{key} {found}; it must be {expected}")

    def unimplemented(self, key: str, advice: str) -> CheckpointError:
        return CheckpointError(
            f"config.json: {self.prefix}{key} is {self.get(key)!r:.80}, which is not implemented; {advice}"
        )
