"""Back ends with real faults, made of the real CPU kernels."""

import dataclasses

import jax
import jax.numpy as jnp

from infire_jax.kernels.attention.cpu import CpuAttention
from infire_jax.layers.norm import normalise
from infire_jax.layers.rope import Rotation
from unweight import cpu
from unweight.cpu.choices import Loops
from unweight.layouts.panels import TABLE_WORDS


def on_this_cpu(kind=cpu.Cpu, **fields):
    return kind(**{"path": cpu.paths()[0], "threads": 1} | fields)


def without_escapes(arrays):
    return arrays | {"index": arrays["index"].at[..., TABLE_WORDS:].set(0)}


@dataclasses.dataclass(frozen=True)
class ForgetsEscapes(cpu.Cpu):
    """Right but for one weight in thousands."""

    def matmul(self, x, packed):
        return super().matmul(x, dataclasses.replace(packed, arrays=without_escapes(packed.arrays)))


@dataclasses.dataclass(frozen=True)
class DoesNotCompile(cpu.Cpu):
    def matmul(self, x, packed):
        result = jax.ShapeDtypeStruct((len(x), packed.shape[0]), jnp.float32)
        return jax.ffi.ffi_call("a_kernel_that_was_never_built", result)(x)


@dataclasses.dataclass(frozen=True)
class LooksUpTheNextRow(cpu.Cpu):
    def lookup(self, packed, ids):
        return super().lookup(packed, (ids + 1) % packed.shape[0])


@dataclasses.dataclass(frozen=True)
class WrongWithOneChoice(cpu.Cpu):
    """With that choice it drops the last column, or with `subtly` scales by one unit in the last place."""

    choice_at_fault = Loops(prefetch_bytes=1024)
    subtly: bool = False

    def matmul(self, x, packed):
        if self.choice(packed.shape, len(x)) != self.choice_at_fault:
            return super().matmul(x, packed)
        if self.subtly:
            return super().matmul(x, packed) * (1 + 2.0**-23)
        return super().matmul(x.at[:, -1].set(0), packed)


@dataclasses.dataclass(frozen=True)
class WrongWithStacks(cpu.Cpu):
    fault: str = "forgets escapes"

    def grouped_matmul(self, x, stack, sizes):
        arrays = stack.arrays
        if self.fault == "forgets escapes":
            arrays = without_escapes(arrays)
        if self.fault == "takes the next member":
            arrays = jax.tree.map(lambda array: jnp.roll(array, -1, 0), arrays)
        if self.fault == "multiplies the rows left over":
            sizes = sizes.at[-1].add(len(x) - sizes.sum())
        return super().grouped_matmul(x, dataclasses.replace(stack, arrays=arrays), sizes)


@dataclasses.dataclass(frozen=True)
class RoundsTowardsZero(cpu.Cpu):
    """Wrong only in a fused step, by up to twice what rounding may be."""

    fused: bool = dataclasses.field(default=True, kw_only=True)

    def rounded_matmul(self, x, packed):
        bits = jax.lax.bitcast_convert_type(self.matmul(x, packed), jnp.uint32) >> 16
        return jax.lax.bitcast_convert_type(bits.astype(jnp.uint16), jnp.bfloat16)


@dataclasses.dataclass(frozen=True)
class FusedInXla(CpuAttention):
    """Decodes from a matmul's terms with the layers' own arithmetic. It is right unless it has a `fault`."""

    fused: bool = dataclasses.field(default=True, kw_only=True)
    fault: str = ""

    def fuses(self, shape):
        return self.fused

    def decode_fused(self, terms, transform, pool, batch, firsts, scale, dtype, sinks):
        tokens, kv_heads, dim = len(firsts), pool.shape[1], 2 * transform.cos.shape[-1]
        sums = (
            (terms[:-1] if self.fault == "drops a term" else terms).sum(0)[:tokens].reshape(tokens, -1, dim)
        )
        q, k, v = jnp.split(sums, [sums.shape[1] - 2 * kv_heads, sums.shape[1] - kv_heads], axis=1)
        if norms := transform.norms[:: -1 if self.fault == "swaps the norms" else 1]:
            q, k = (normalise(x, transform.epsilon) * weight for x, weight in zip((q, k), norms, strict=True))
        sin = -transform.sin if self.fault == "turns the other way" else transform.sin
        rotate = Rotation(batch.positions, transform.cos, sin, interleaved=False)
        k = k if self.fault == "leaves the keys" else rotate(k)
        q, k, v = (x.astype(jnp.bfloat16) for x in (rotate(q), k, v))
        out, pool = self(q.astype(jnp.float32), k, v, pool, batch, firsts, scale, sinks)
        return out.astype(dtype), pool
