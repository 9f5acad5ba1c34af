"""Logical axes, and how each is cut over a stage's devices."""

import dataclasses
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
class Partition:
    """Cuts the axes that a model names over `devices`, by the rules."""

    devices: int = 1
    rules: Mapping[str, str] = dataclasses.field(default_factory=dict)
    expert: int = 1  # the size of that mesh axis, a factor of `devices`

    def axis(self, name: str, size: int) -> Axis:
        return Axis(size, group_ways=self._ways(name))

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
        tensor = self.devices // self.expert
        return (
            Axis(count, group_ways=min(self._ways("experts"), self.expert), over=("expert",), stride=tensor),
            Axis(width // unit, unit=unit, group_ways=min(self._ways("mlp"), tensor), over=("tensor",)),
        )

    def _ways(self, name: str) -> int:
        return 1 if self.rules.get(name, RULES[name][0]) == "none" else self.devices
