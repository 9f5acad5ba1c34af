"""A sharding as typed values. Whatever can be checked without a model or devices is checked here."""

import dataclasses
import itertools
import reprlib
from collections.abc import Mapping, Sequence

# For each logical axis, the mesh axes that it may follow. The first is the default.
RULES = {
    "heads": ("tensor", "none"),
    "mlp": ("tensor", "none"),
    "vocab": ("tensor", "none"),
    "experts": ("expert", "none"),
}
MOST_DEVICES = 65536


class ShardingError(ValueError):
    """A sharding that cannot work. The message gives the valid choices."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class MeshSpec:
    """`pipeline` stages of `expert * tensor` devices each, taken from `devices` in order."""

    devices: Sequence[int] | None = None  # places in `jax.devices()`; by default the first that are free
    tensor: int = 1
    pipeline: int = 1
    expert: int = 1
    stage_layers: Sequence[int] | None = None  # by default the stages are balanced

    def __post_init__(self) -> None:
        for name in ("tensor", "pipeline", "expert"):
            if not is_whole(getattr(self, name), 1):
                raise ShardingError(
                    f"{name} must be a whole number of at least 1, not {shown(getattr(self, name))}"
                )
        for name, least in (("devices", 0), ("stage_layers", 1)):
            if (values := getattr(self, name)) is None:
                continue
            if not isinstance(values, list | tuple | range) or not all(
                is_whole(value, least) for value in values
            ):
                raise ShardingError(
                    f"{name} must be a list of whole numbers of at least {least}, not {shown(values)}"
                )
            object.__setattr__(self, name, tuple(values))
        if self.size > MOST_DEVICES:
            raise ShardingError(f"the mesh needs {self.size} devices, and can have at most {MOST_DEVICES}")
        if self.devices is not None and len(set(self.devices)) < len(self.devices):
            raise ShardingError(f"devices names a device twice: {shown(list(self.devices))}")
        if self.devices is not None and len(self.devices) != self.size:
            raise ShardingError(
                f"devices lists {len(self.devices)}, but pipeline {self.pipeline} x tensor {self.tensor}"
                f" x expert {self.expert} takes {self.size}; the product must equal the number of devices"
            )
        if self.stage_layers is not None and len(self.stage_layers) != self.pipeline:
            raise ShardingError(
                f"stage_layers has {len(self.stage_layers)} entries, but pipeline is {self.pipeline}:"
                " give one number for each stage"
            )

    @property
    def size(self) -> int:
        return self.pipeline * self.stage_size

    @property
    def stage_size(self) -> int:
        return self.expert * self.tensor

    def avoiding(self, taken: Sequence[int]) -> "MeshSpec":
        """This mesh with the first devices that are not taken, unless it names its own."""
        free = itertools.filterfalse(set(taken).__contains__, itertools.count())
        return (
            self if self.devices else dataclasses.replace(self, devices=[*itertools.islice(free, self.size)])
        )


@dataclasses.dataclass(frozen=True, kw_only=True)
class ShardingSpec:
    """One `mesh`, which prefill and decode share, or one for each. `rules` maps logical axes to mesh axes."""

    mesh: MeshSpec | None = None  # by default one device
    prefill: MeshSpec | None = None
    decode: MeshSpec | None = None
    rules: Mapping[str, str] = dataclasses.field(default_factory=dict)

    def __post_init__(self) -> None:
        for name in ("mesh", "prefill", "decode"):
            if not isinstance(getattr(self, name), MeshSpec | None):
                raise ShardingError(f"{name} must be a MeshSpec, not {getattr(self, name)!r}")
        if not isinstance(self.rules, Mapping):
            raise ShardingError(f"rules must map logical axes to mesh axes, not be {self.rules!r}")
        if self.mesh and (self.prefill or self.decode):
            raise ShardingError("give either [mesh], or [prefill] and [decode], not both")
        for axis, target in self.rules.items():
            if axis not in RULES:
                raise ShardingError(f"rules names the axis {axis!r}; choose from {', '.join(RULES)}")
            if target not in RULES[axis]:
                raise ShardingError(
                    f"the rule for {axis} is {shown(target)}; choose from {', '.join(RULES[axis])}"
                )

    def meshes(self, role: str) -> dict[str, MeshSpec]:
        """The meshes of a process that does "prefill", "decode" or "both", by what each is for."""
        if not (self.prefill or self.decode):
            return {role: self.mesh or MeshSpec()}
        for name in ("prefill", "decode") if role == "both" else (role,):
            if getattr(self, name) is None:
                raise ShardingError(f"there is no [{name}] table; add it, or give one [mesh]")
        if role != "both":
            return {role: getattr(self, role)}
        assert self.prefill and self.decode
        if self.prefill.devices and self.prefill == self.decode:
            return {role: self.prefill}
        prefill = self.prefill.avoiding(self.decode.devices or ())
        decode = self.decode.avoiding(prefill.devices or ())
        if shared := sorted({*(prefill.devices or ())} & {*(decode.devices or ())}):
            raise ShardingError(
                f"[prefill] and [decode] both name device {shared[0]};"
                " give each its own devices, or let them share one [mesh]"
            )
        return {"prefill": prefill, "decode": decode}


def is_whole(value: object, least: int) -> bool:
    return type(value) is int and least <= value < 2**63  # TOML's own range


def shown(value: object) -> str:
    """A value for a message, however long or deep it is."""
    short = reprlib.Repr()
    short.maxlist, short.maxlevel = 64, 2
    try:
        return short.repr(value)
    except ValueError:  # Python does not print thousands of digits
        return "a value with a huge number"
