"""Back ends with real faults, made of the real CPU kernels."""

import dataclasses

import jax
import jax.numpy as jnp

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
