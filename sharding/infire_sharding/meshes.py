"""Builds one mesh for each pipeline stage, from a spec and the devices at hand."""

from collections.abc import Sequence

import jax
import numpy as np
from jax.sharding import Mesh

from infire_sharding.spec import MeshSpec, ShardingError

MESH_AXES = ("expert", "tensor")


def stage_meshes(spec: MeshSpec, available: Sequence[jax.Device]) -> list[Mesh]:
    """One mesh for each stage. Tensor parallelism talks the most, so it gets neighbouring devices."""
    chosen = spec.devices or range(spec.size)
    if max(chosen) >= len(available):
        needs = f"names device {max(chosen)}" if spec.devices else f"needs {spec.size} devices"
        hint = (
            f"; --cpu-devices {max(chosen) + 1} makes virtual ones" if available[0].platform == "cpu" else ""
        )
        present = (
            "there is only device 0"
            if len(available) == 1
            else f"there are only devices 0 to {len(available) - 1}"
        )
        raise ShardingError(f"the sharding {needs}, but {present}{hint}")
    grid = np.array([available[index] for index in chosen]).reshape(spec.pipeline, spec.expert, spec.tensor)
    return [Mesh(devices, MESH_AXES) for devices in grid]
