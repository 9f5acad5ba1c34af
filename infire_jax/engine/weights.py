"""How one mesh is to hold a model, and the loading of its stages."""

import dataclasses
import functools
from collections.abc import Sequence

import jax
from jax.sharding import Mesh

from infire_jax import loading
from infire_jax.checkpoint import TensorSource
from infire_jax.engine import placement
from infire_jax.engine.config import EngineConfig
from infire_jax.engine.kernels import settle_kernels
from infire_jax.engine.paging import Paging
from infire_jax.engine.programs import Duty, paging_of, pool_shape
from infire_jax.hosts.group import Hosts
from infire_jax.layers.attention.paged import PagedAttention
from infire_jax.loading import bytes_of
from infire_jax.models import Decoder, ModelConfig
from infire_jax.progress import progress
from infire_sharding import MeshSpec, Partition
from unweight.backend import Backend


@dataclasses.dataclass
class Plan:
    """How one mesh is to hold the model."""

    role: Duty
    model: ModelConfig
    meshes: list[Mesh]
    partition: Partition
    cuts: list[range]
    matmul: Backend
    attention: PagedAttention
    shapes: Decoder  # the whole model, with no data

    @property
    def ranks(self) -> list[list[int]]:
        return [ranks_of(mesh) for mesh in self.meshes]

    @property
    def paging(self) -> Paging:
        return paging_of(self.shapes, self.attention)

    @property
    def page_bytes(self) -> list[int]:
        """For each stage, over its devices."""
        page = bytes_of(pool_shape(self.shapes, self.meshes[0], self.attention, 0))
        return [page * self.paging.arrays(layers) for layers in self.cuts]


def ranks_of(mesh: Mesh) -> list[int]:
    return sorted({device.process_index for device in mesh.devices.flat})


def local_devices(meshes: Sequence[Mesh]) -> list[jax.Device]:
    return [device for mesh in meshes for device in mesh.local_devices]


def plan(
    config: EngineConfig,
    role: Duty,
    spec: MeshSpec,
    meshes: list[Mesh],
    partition: Partition,
    model: ModelConfig,
    tensors: TensorSource,
    matmul: Backend,
    hosts: Hosts,
) -> Plan:
    whole, dtype = Decoder(model, partition), functools.partial(loading.dtype_of, tensors=tensors)

    @functools.cache
    def shapes(backend: Backend) -> Decoder:
        return loading.abstract_stage(whole, meshes[0], backend, config.weights == "unweight", dtype)

    matmul, attention = settle_kernels(config, matmul, local_devices(meshes), shapes)
    cuts = placement.cut_stages("decode" if role == "draft" else role, spec, meshes, shapes(matmul), hosts)
    return Plan(role, model, meshes, partition, cuts, matmul, attention, shapes(matmul))


def load(config: EngineConfig, plan: Plan, tensors: TensorSource, hosts: Hosts) -> dict[int, Decoder]:
    """This host's stages, by their place."""
    compress = config.weights == "unweight"
    parts = {
        index: Decoder(plan.model, plan.partition, layers)
        for index, layers in enumerate(plan.cuts)
        if hosts.rank in plan.ranks[index]
    }

    def most(ranks: list[int], value: int) -> int:
        return max(hosts.gather(value, ranks))

    sizes = [
        loading.stored_bytes(each, tensors) for part in parts.values() for each in loading.declared(part)
    ]
    with progress("encoding" if compress else "loading", sum(sizes)) as bar:
        return {
            index: loading.load_stage(
                part,
                plan.meshes[index],
                plan.matmul,
                compress,
                tensors,
                bar.update,
                functools.partial(most, plan.ranks[index]),
            )
            for index, part in parts.items()
        }
