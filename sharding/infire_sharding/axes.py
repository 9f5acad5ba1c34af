"""Logical axes, and how each is cut over a stage's devices."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from infire_sharding.meshes import MESH_AXES
from infire_sharding.spec import RULES


@dataclasses.dataclass(frozen=True)
class Axis:
    """An axis of `groups` x `members` x `unit` elements, cut between groups and then between members.

    Shards are equal. Where the axis does not divide, the last group or member is repeated: unlike zeros, a
    copy compresses as its source does. `mask` keeps the copies out of a result.
    """

    groups: int
    members: int = 1
    unit: int = 1
    group_ways: int = 1
    member_ways: int = 1
    over: tuple[str, ...] = MESH_AXES  # the mesh axes that cut it
    stride: int = 1  # adjacent devices that hold the same shard

    @property
    def size(self) -> int:
        return self.groups * self.members * self.unit

    @property
    def ways(self) -> int:
        return self.group_ways * self.member_ways

    @property
    def devices(self) -> int:
        """The devices after which the shards repeat."""
        return self.ways * self.stride

    @property
    def local_groups(self) -> int:
        return -(-self.groups // self.group_ways)

    @property
    def local_members(self) -> int:
        return -(-self.members // self.member_ways)

    @property
    def local(self) -> int:
        """The elements on each device."""
        return self.local_groups * self.local_members * self.unit

    def indices(self, device: int) -> np.ndarray:
        """For each element on a stage's device, its place on the whole axis."""
        group, member, offset = self._coordinates(device // self.stride, np)
        group, member = np.minimum(group, self.groups - 1), np.minimum(member, self.members - 1)
        return (group * self.members + member) * self.unit + offset

    def _coordinates(self, shard: Any, xp: Any) -> tuple[Any, Any, Any]:
        units, offset = xp.divmod(xp.arange(self.local), self.unit)
        group = shard % self.ways // self.member_ways * self.local_groups + units // self.local_members
        member = shard % self.member_ways * self.local_members + units % self.local_members
        return group, member, offset

    # The rest runs under `shard_map`, or anywhere if the axis is whole.

    def shard(self) -> Array | int:
        return jax.lax.axis_index(self.over) if self.ways > 1 else 0

    def mask(self, x: Float[Array, "... local"], fill: float) -> Float[Array, "... local"]:
        if self.local * self.ways == self.size:
            return x
        group, member, _ = self._coordinates(self.shard(), jnp)
        return jnp.where((group < self.groups) & (member < self.members), x, fill)

    def sum(self, partial: Array, *others: "Axis") -> Array:
        """Finish a sum over this axis and any others: the all-reduce."""
        over = tuple(name for axis in (self, *others) if axis.ways > 1 for name in axis.over)
        return jax.lax.psum(partial, over) if over else partial

    def stack(self, x: Array) -> Array:
        """Every shard's `x`, along a new last axis but one."""
        return jax.lax.all_gather(x, self.over, axis=x.ndim - 1) if self.ways > 1 else x[..., None, :]

    def gather(self, x: Float[Array, "... local"]) -> Float[Array, "... size"]:
        """The whole of an axis that is cut between groups alone."""
        return self.stack(x).reshape(*x.shape[:-1], -1)[..., : self.size]


@dataclasses.dataclass(frozen=True)
class Joined:
    """Axes that make up one axis of a tensor, and are each cut on their own. A shard has them in a row."""

    axes: tuple[Axis, ...]
    interleaved: bool = False  # in the tensor they take turns, rather than follow each other

    @property
    def size(self) -> int:
        return sum(axis.size for axis in self.axes)

    @property
    def local(self) -> int:
        return sum(axis.local for axis in self.axes)

    @property
    def ways(self) -> int:
        return max(axis.ways for axis in self.axes)

    @property
    def devices(self) -> int:
        return max(axis.devices for axis in self.axes)

    def runs(self, device: int) -> list[np.ndarray]:
        """For each axis, the places of a device's elements in the tensor."""
        count, starts = len(self.axes), np.cumsum([0, *(axis.size for axis in self.axes)])
        return [
            count * axis.indices(device) + place if self.interleaved else starts[place] + axis.indices(device)
            for place, axis in enumerate(self.axes)
        ]

    def indices(self, device: int) -> np.ndarray:
        return np.concatenate(self.runs(device))

    def shard(self) -> Array | int:
        return max(self.axes, key=lambda axis: axis.ways).shard()


@dataclasses.dataclass(frozen=True)
class Partition:
    """Cuts the axes that a model names over `devices`, by the rules."""

    devices: int = 1
    rules: Mapping[str, str] = dataclasses.field(default_factory=dict)
    expert: int = 1  # the size of that mesh axis, a factor of `devices`
    unit: int = 1  # feed-forward layers are cut between runs of this, as far as it divides their width

    def axis(self, name: str, size: int) -> Axis:
        unit = math.gcd(size, self.unit) if name == "mlp" else 1
        return Axis(size // unit, unit=unit, group_ways=self._ways(name))

    def grouped(self, name: str, groups: int, members: int, unit: int) -> tuple[Axis, Axis]:
        """The axes of members, and of what each group's members share: query heads, and KV heads.

        Where a group is split, what it shares is replicated. The cut with the fewest members on a device
        wins, and then the one with the fewest groups.
        """
        ways = self._ways(name)
        cuts = [
            Axis(groups, members, unit, ways // split, split)
            for split in range(1, ways + 1)
            if ways % split == 0
        ]
        best = min(cuts, key=lambda axis: (axis.local, axis.local_groups))
        return best, dataclasses.replace(best, members=1)

    def experts(self, count: int, width: int, unit: int) -> tuple[Axis, Axis]:
        """The axes of routed experts and of the width of each, which is cut between runs of `unit`."""
        tensor, unit = self.devices // self.expert, math.lcm(unit, math.gcd(width, self.unit))
        return (
            Axis(count, group_ways=min(self._ways("experts"), self.expert), over=("expert",), stride=tensor),
            Axis(width // unit, unit=unit, group_ways=min(self._ways("mlp"), tensor), over=("tensor",)),
        )

    def _ways(self, name: str) -> int:
        return 1 if self.rules.get(name, RULES[name][0]) == "none" else self.devices
