"""The Hopper back end: it pads the operands, picks a kernel, and adds up what the kernel returns."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any

import einops
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, BFloat16, Float, Float32, Int, Shaped

from unweight.backend import Backend
from unweight.choice import warn_once
from unweight.hopper import choices
from unweight.hopper.choices import OCTET, Choice, Expand, LargeBatch, SmallBatch
from unweight.hopper.expand import expand, matmul_expanded, matmul_transposed
from unweight.hopper.grouped import matmul_grouped
from unweight.hopper.large_batch import matmul_large_batch
from unweight.hopper.readers import has_reader
from unweight.hopper.small_batch import matmul_small_batch
from unweight.layouts.fragments import TILE, Fragments, count_tiles
from unweight.layouts.int4_fragments import Int4Fragments
from unweight.layouts.plain import Plain, as_floats
from unweight.layouts.scaled_fragments import Fp8Fragments, Mxfp4Fragments
from unweight.packed import CodedLayout, Layout, Packed, Shape, Stack
from unweight.quantized import QuantizedLayout
from unweight.scaled import Fp8Layout, Mxfp4Layout

OLDEST_JAX, FIRST_UNTESTED_JAX = (0, 10, 2), (0, 13)
COPY_COLUMNS = 8  # the copy engine reads rows that begin at multiples of 16 bytes

_KERNELS: dict[type, Callable[..., Array]] = {
    SmallBatch: matmul_small_batch,
    LargeBatch: matmul_large_batch,
    Expand: matmul_expanded,
}


@dataclasses.dataclass(frozen=True)
class Hopper(Backend):
    """Pallas kernels for packed matrices and for stacks. A dense matrix goes to XLA's matmul.

    `interpret` runs the kernels on any device, very slowly, with race detection.
    """

    coded: type[CodedLayout] = Fragments
    interpret: bool = False
    int4: type[QuantizedLayout] = dataclasses.field(default=Int4Fragments, kw_only=True)
    fp8: type[Fp8Layout] = dataclasses.field(default=Fp8Fragments, kw_only=True)
    mxfp4: type[Mxfp4Layout] = dataclasses.field(default=Mxfp4Fragments, kw_only=True)
    fused: bool = dataclasses.field(default=True, kw_only=True)

    @property
    def name(self) -> str:
        return "hopper"

    def reads(self, layout: Layout) -> bool:
        return has_reader(layout) or isinstance(layout, Int4Fragments | Plain)

    def has_kernel(self, layout: Layout) -> bool:
        return has_reader(layout)

    def has_grouped_kernel(self, layout: Layout) -> bool:
        return True

    def bucket(self, tokens: int) -> int:
        return choices.bucket(tokens)

    def candidates(self, shape: Shape, tokens: int) -> tuple[Choice, ...]:
        return choices.candidates(shape, tokens)

    def decode(self, packed: Packed) -> Shaped[Array, "out in"]:
        if not self._rebuilds(packed):
            return super().decode(packed)
        bits = expand(packed, range(count_tiles(packed.shape)[0]), jnp.uint16, self.interpret)
        return as_floats(bits[: packed.shape[0], : packed.shape[1]], packed.dtype)

    def matmul(self, x: Float[Array, "tokens in"], packed: Packed) -> Float[Array, "tokens out"]:
        if not self._rebuilds(packed):
            return super().matmul(x, packed)
        if x.dtype == jnp.bfloat16:
            return self.partial_sums(x, packed)[:, : len(x)].sum(axis=0)
        products = self.matmul(einops.rearrange(split(x), "part token column -> (part token) column"), packed)
        return einops.reduce(products, "(part token) row -> token row", "sum", token=x.shape[0])

    def partial_sums(self, x: Float[Array, "tokens in"], packed: Packed) -> Float[Array, "parts rows out"]:
        if not self._rebuilds(packed) or x.dtype != jnp.bfloat16:
            return super().partial_sums(x, packed)
        choice = self.choice(packed.shape, len(x))
        sums = _KERNELS[type(choice)](self._padded(x, choice), packed, choice, self.interpret)
        return sums[..., : packed.shape[0]]

    def rounded_matmul(self, x: Float[Array, "tokens in"], packed: Packed) -> BFloat16[Array, "tokens out"]:
        if not self._rebuilds(packed) or x.dtype != jnp.bfloat16:
            return super().rounded_matmul(x, packed)
        choice = self.choice(packed.shape, len(x))
        if not choice.can_round():
            return super().rounded_matmul(x, packed)
        multiply = _KERNELS[type(choice)]
        sums = multiply(self._padded(x, choice), packed, choice, self.interpret, rounded=True)
        return sums[: len(x), : packed.shape[0]]

    def matmul_transposed(self, y: Float[Array, "tokens out"], packed: Packed) -> Float[Array, "tokens in"]:
        if not self._rebuilds(packed):
            return super().matmul_transposed(y, packed)
        rows, columns = packed.shape
        parts = y if y.dtype == jnp.bfloat16 else split(y).reshape(-1, rows)
        products = matmul_transposed(parts, packed, choices.transposed(packed.shape), self.interpret)
        return einops.reduce(
            products[:, :columns], "(part token) column -> token column", "sum", token=len(y)
        )

    def grouped_matmul(
        self, x: Float[Array, "rows in"], stack: Stack, sizes: Int[Array, " count"]
    ) -> Float[Array, "rows out"]:
        if isinstance(stack.layout, Plain) and (stack.dtype != jnp.bfloat16 or stack.shape[1] % COPY_COLUMNS):
            warn_once(
                f"a dense stack of {stack.dtype} {stack.shape} is on the slow path, a loop in plain XLA:"
                f" the kernel needs bfloat16, and a multiple of {COPY_COLUMNS} columns"
            )
            return super().grouped_matmul(x, stack, sizes)
        if has_reader(stack.layout) and not self._rebuilds(stack):
            return super().grouped_matmul(x, stack, sizes)
        if x.dtype == jnp.bfloat16:
            return matmul_grouped(x, stack, sizes, choices.grouped(stack, len(x)), self.interpret)
        parts = einops.rearrange(split(x), "part row column -> (row part) column")
        products = self.grouped_matmul(parts, stack, 3 * sizes)
        return einops.reduce(products, "(row part) out -> row out", "sum", part=3)

    def _rebuilds(self, weights: Packed | Stack) -> bool:
        """Whether a reader gives these weights."""
        if has_reader(weights.layout) and weights.dtype != jnp.bfloat16:
            warn_once(
                f"quantised weights of a {weights.dtype} model are on the slow path, which rebuilds them in"
                " plain XLA: the kernels rebuild bfloat16"
            )
        return has_reader(weights.layout) and weights.dtype == jnp.bfloat16

    def _padded(self, x: BFloat16[Array, "tokens in"], choice: Choice) -> BFloat16[Array, "rows columns"]:
        tokens, columns = x.shape
        # Up to one group of eight rows, the copy engine makes up the missing ones with zeros.
        unpadded = self.fused and isinstance(choice, SmallBatch) and tokens < OCTET
        return jnp.pad(x, ((0, 0 if unpadded else choice.padded(tokens) - tokens), (0, -columns % TILE)))


def split(x: Float32[Array, "*shape"]) -> BFloat16[Array, "3 *shape"]:
    """Three parts that add up to `x`: 8 of its 24 significant bits in each."""

    def leading(value: Array) -> Array:
        # Masked, not converted: rounding may overflow, and XLA may skip a conversion there and back.
        bits = jax.lax.bitcast_convert_type(value, jnp.uint32) & np.uint32(0xFFFF0000)
        return jax.lax.bitcast_convert_type(bits, jnp.float32)

    finite = jnp.isfinite(x)
    rest = jnp.where(finite, x - leading(x), 0)
    parts = [jnp.where(finite, leading(x), x), leading(rest), rest - leading(rest)]
    return jnp.stack(parts).astype(jnp.bfloat16)


def unsupported(device: Any) -> str | None:
    """Why the kernels cannot run on this device or with this JAX, or None if they can."""
    if device.platform not in ("gpu", "cuda") or getattr(device, "compute_capability", None) != "9.0":
        return f"the kernels need a Hopper GPU (compute capability 9.0), and this is a {device.device_kind}"
    if not OLDEST_JAX <= jax.__version_info__ < FIRST_UNTESTED_JAX:
        return f"the kernels need JAX 0.10.2 to 0.12, and this is JAX {jax.__version__}"
    return None
