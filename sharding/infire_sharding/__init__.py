"""How a model lies on devices: the sharding file, meshes, logical axes and stage balancing. Internal."""

from infire_sharding.axes import Axis, Joined, Partition
from infire_sharding.balance import Cost, balance, cheapest_cut, check_fit, spans_of
from infire_sharding.file import format_sharding, parse_sharding, read_sharding
from infire_sharding.meshes import MESH_AXES, stage_meshes
from infire_sharding.spec import MeshSpec, ShardingError, ShardingSpec

__all__ = [
    "MESH_AXES",
    "Axis",
    "Cost",
    "Joined",
    "MeshSpec",
    "Partition",
    "ShardingError",
    "ShardingSpec",
    "balance",
    "cheapest_cut",
    "check_fit",
    "format_sharding",
    "parse_sharding",
    "read_sharding",
    "spans_of",
    "stage_meshes",
]
