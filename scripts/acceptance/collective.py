"""All-reduces over the free cards, within a CUDA graph and outside any, and the memory that NCCL takes."""

import functools
from collections.abc import Iterator, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding

from acceptance.records import Record, attempt
from acceptance.scale import Scale
from infire_jax.engine.startup import budget, cards
from infire_jax.kernels.checks import KernelFault
from infire_jax.kernels.checks.launch import blaming, results
from infire_jax.runner.graphs import Graphs, compile_options
from infire_jax.tuning.timing import race, timer
from unweight.backend import Backend

WAYS: dict[str, Graphs] = {"between graphs": "pieces", "in a graph": "whole"}


def run(backend: Backend, device: jax.Device, scale: Scale) -> Iterator[Record]:
    if len(devices := jax.local_devices()) == 1:
        yield {"check": "all-reduce", "ok": True, "skipped": "there is only one free card"}
        return
    jax.block_until_ready([jax.device_put(np.zeros(1), each) + 1 for each in devices])  # XLA takes its share
    before = used(devices)
    for way, graphs in WAYS.items():
        for tokens in sorted({min(scale.served), max(scale.served)}):
            check = f"all-reduce of {tokens} tokens on {len(devices)}, {way}"
            yield attempt(check, all_reduce, devices, tokens, scale, graphs)
    yield memory(before, used(devices))


def all_reduce(devices: Sequence[jax.Device], tokens: int, scale: Scale, graphs: Graphs) -> Record:
    """As many in a row as a step has. The numbers stay small and whole, so any order gives exact sums."""
    count, shape = 2 * scale.model["num_hidden_layers"], (len(devices), tokens, scale.model["hidden_size"])
    own = np.random.default_rng(0).integers(8, size=shape).astype(np.float32)
    mesh = Mesh(np.array(devices), ("tensor",))

    def chain(own: jax.Array) -> jax.Array:
        total = jnp.zeros_like(own[0])
        for _ in range(count):
            total = jax.lax.psum(own[0] + total % 7, "tensor")
        return total

    expected = functools.reduce(lambda total, _: (own + total % 7).sum(0), range(count), 0 * own[0])
    options = None if devices[0].platform == "cpu" else compile_options(graphs)
    mapped = jax.shard_map(chain, mesh=mesh, in_specs=jax.P("tensor"), out_specs=jax.P(), check_vma=False)
    with blaming("the all-reduce", devices):
        shards = jax.device_put(own, NamedSharding(mesh, jax.P("tensor")))
        launch = functools.partial(jax.jit(mapped, compiler_options=options), shards)
        for _ in range(3):  # XLA runs a program with collectives once before it captures the graph
            for device, total in results(launch(), patience=20):
                if not np.array_equal(total, expected):
                    raise KernelFault(f"the all-reduce gave wrong sums on {device}")
        (seconds,) = race(
            [timer(lambda: launch().block_until_ready())]
        )  # a CPU's queued collectives deadlock
    return {"us": round(1e6 * seconds / count, 1)}


def used(devices: Sequence[jax.Device]) -> list[int]:
    seen = [] if devices[0].platform == "cpu" else cards.visible(cards.installed())
    return [seen[device.local_hardware_id].used for device in devices] if seen else []


def memory(before: Sequence[int], after: Sequence[int]) -> Record:
    """What the collectives have added to the fullest card, against what the engine leaves for them."""
    if not (before and after):
        return {"check": "NCCL's memory", "ok": True, "skipped": "nvidia-smi tells nothing of these devices"}
    took, allowed = max(np.subtract(after, before).tolist()), budget.nccl_bytes(len(after))
    figures = {"gib": round(took / budget.GIB, 2), "allowed_gib": round(allowed / budget.GIB, 2)}
    return {"check": "NCCL's memory", "ok": took <= allowed} | figures
