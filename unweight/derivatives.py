"""Derivatives of a product with respect to its input. The weights are constants.

JAX cannot see into a kernel, and of the reference it would keep every expanded block for the backward pass.
A product is linear in its input, so its derivative is one primitive, whose transpose is the product from the
other side. All that the backward pass keeps is the resident matrix itself.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir
from jaxtyping import Array, Float, Int

from unweight.packed import Packed, Stack


@jax.custom_jvp
def product(
    x: Float[Array, "rows in"], w: Packed | Stack, sizes: Int[Array, " count"] | None
) -> Float[Array, "rows out"]:
    """The back end's `matmul`, or its `grouped_matmul` for a stack."""
    return _multiply(x, w, sizes, transposed=False)


@product.defjvp
def _product_jvp(primals: tuple[Any, ...], tangents: tuple[Any, ...]) -> tuple[Array, Array]:
    x, *constants = primals
    leaves, tree = jax.tree.flatten(jax.lax.stop_gradient(constants))
    # Without the barrier, XLA keeps a GPU kernel's partial sums for the backward pass, and not their total.
    result = jax.lax.optimization_barrier(product(x, *constants))
    return result, _linear.bind(tangents[0], *leaves, tree=tree, transposed=False)


def _multiply(x: Array, w: Packed | Stack, sizes: Array | None, transposed: bool) -> Array:
    backend = w.backend
    if isinstance(w, Packed):
        return (backend.matmul_transposed if transposed else backend.matmul)(x, w)
    assert sizes is not None
    return (backend.grouped_matmul_transposed if transposed else backend.grouped_matmul)(x, w, sizes)


def _run(x: Array, *leaves: Array, tree: Any, transposed: bool) -> Array:
    w, sizes = jax.tree.unflatten(tree, leaves)
    return _multiply(x, w, sizes, transposed)


def _result(x: Any, *leaves: Any, tree: Any, transposed: bool) -> Any:
    w, _ = jax.tree.unflatten(tree, leaves)
    return x.update(shape=(x.shape[0], w.shape[transposed]), dtype=jnp.dtype(jnp.float32), weak_type=False)


def _jvp(primals: list[Array], tangents: list[Any], **params: Any) -> tuple[Array, Array]:
    tangent = ad.instantiate_zeros(tangents[0])
    return _linear.bind(*primals, **params), _linear.bind(tangent, *primals[1:], **params)


def _transpose(cotangent: Any, x: Any, *leaves: Array, tree: Any, transposed: bool) -> list[Any]:
    # Where `x` is bfloat16, so is the cotangent on its way in: tensor cores take nothing wider.
    rounded = ad.instantiate_zeros(cotangent).astype(x.aval.dtype)
    result = _linear.bind(rounded, *leaves, tree=tree, transposed=not transposed)
    return [result.astype(x.aval.dtype), *[None] * len(leaves)]


def _batch(operands: list[Array], axes: list[int | None], **params: Any) -> tuple[Array, int]:
    mapped = {at: jnp.moveaxis(operands[at], axis, 0) for at, axis in enumerate(axes) if axis is not None}
    w, _ = jax.tree.unflatten(params["tree"], operands[1:])
    if list(mapped) == [0] and isinstance(w, Packed):  # more rows, for one pass over the weights
        x = mapped[0]
        return _linear.bind(x.reshape(-1, x.shape[-1]), *operands[1:], **params).reshape(*x.shape[:2], -1), 0

    def one(slices: dict[int, Array]) -> Array:
        return _linear.bind(*(slices.get(at, operand) for at, operand in enumerate(operands)), **params)

    return jax.lax.map(one, mapped), 0


_linear = Primitive("unweight_linear")
_linear.def_impl(jax.jit(_run, static_argnames=("tree", "transposed")))
_linear.def_abstract_eval(_result)
mlir.register_lowering(_linear, mlir.lower_fun(_run, multiple_results=False))
ad.primitive_jvps[_linear] = _jvp
ad.primitive_transposes[_linear] = _transpose
batching.primitive_batchers[_linear] = _batch
