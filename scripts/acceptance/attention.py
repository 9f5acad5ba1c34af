"""Paged attention: checked, then timed beside the plain-XLA path."""

from collections.abc import Callable, Iterator

import jax
import jax.numpy as jnp
import numpy as np

from acceptance.records import Record, attempt
from acceptance.scale import Scale
from infire_jax.kernels.attention.paged import Batch, KVShape, PagedAttention
from infire_jax.kernels.checks import check_attention
from infire_jax.kernels.checks.launch import blaming, results
from infire_jax.kernels.registry import choose_attention
from infire_jax.tuning.timing import race, timer
from unweight.backend import Backend


def run(backend: Backend, device: jax.Device, scale: Scale) -> Iterator[Record]:
    """Check and time the model's attention, then as many latent heads: in full, Kimi K2.5's on two cards."""
    heads, kv_heads = scale.model["num_attention_heads"], scale.model["num_key_value_heads"]
    dim, dtype = scale.head_dim, np.dtype(jnp.bfloat16)
    yield from examine("attention", KVShape(kv_heads, heads // kv_heads, dim, dtype), backend, device, scale)
    latent = KVShape(1, heads, 4 * dim + 64, dtype, rank=4 * dim)
    yield from examine("latent attention", latent, backend, device, scale)


def examine(
    name: str, shape: KVShape, backend: Backend, device: jax.Device, scale: Scale
) -> Iterator[Record]:
    kernels = choose_attention(backend, [shape]), PagedAttention(rank=shape.rank)
    layers = min(scale.model["num_hidden_layers"], 8)
    for each in dict.fromkeys(kernels):
        yield attempt(f"{name}, {each.name}", check_attention, each, shape, [device])

    def measure(*step: int) -> Record:
        with blaming(name, [device]):
            ours, plain = race([timer(launcher(each, shape, layers, *step)) for each in kernels])
        return {"kernel_us": round(1e6 * ours / layers, 1), "plain_xla_us": round(1e6 * plain / layers, 1)}

    for sequences, context, new in scale.attention:
        yield attempt(f"{name}, {sequences} x {new} tokens of {context}", measure, sequences, context, new)


def launcher(
    attention: PagedAttention, shape: KVShape, layers: int, sequences: int, context: int, new: int
) -> Callable[[], jax.Array]:
    """Launches one step through several layers, each with its own pool, so that no cache holds them."""
    size, tokens = attention.page_size, sequences * new
    tables = 1 + np.arange(sequences * context // size, dtype=np.int32).reshape(sequences, -1)
    positions = np.arange(context - new, context, dtype=np.int32)
    slots = tables[:, positions // size] * size + positions % size
    starts = np.arange(0, tokens + 1, new, dtype=np.int32)
    batch = Batch(
        *jax.device_put((np.tile(positions, sequences), slots.ravel(), starts, tables)), decode=new == 1
    )  # type: ignore[misc]
    q = jnp.ones((tokens, shape.kv_heads * shape.group, shape.head_dim), jnp.float32)
    kv = jnp.ones((tokens, shape.kv_heads, shape.head_dim), shape.dtype)
    pool = attention.pool(tables.size + 1, shape.kv_heads, shape.head_dim, shape.dtype)
    pools = [attention.allocate(pool) for _ in range(layers)]

    def step(
        pools: list[jax.Array], q: jax.Array, kv: jax.Array, batch: Batch
    ) -> tuple[jax.Array, list[jax.Array]]:
        v, firsts = kv[..., : shape.rank], 0 * batch.positions
        for layer, pool in enumerate(pools):
            out, pools[layer] = attention(q, kv, v, pool, batch, firsts, shape.head_dim**-0.5)
            q = jnp.concatenate([out, q[..., out.shape[2] :]], axis=2)  # so that the layers run in turn
        return q, pools

    program = jax.jit(step, donate_argnums=0)

    def launch() -> jax.Array:
        out, pools[:] = program(pools, q, kv, batch)
        return out

    next(results(launch()))  # reports a hang
    return launch
