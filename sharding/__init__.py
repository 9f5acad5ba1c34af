"""How a model lies on devices: the sharding file, meshes, logical axes and stage balancing. Internal."""

from sharding.axes import Axis, Partition
from sharding.balance import Cost, balance, check_fit
from sharding.file import parse_sharding, read_sharding
from sharding.meshes import MESH_AXES, stage_meshes
from sharding.spec import MeshSpec, ShardingError, ShardingSpec

__all__ = [
    "MESH_AXES",
    "Axis",
    "Cost",
    "MeshSpec",
    "Partition",
    "ShardingError",
    "ShardingSpec",
    "balance",
    "check_fit",
    "parse_sharding",
    "read_sharding",
    "stage_meshes",
]
