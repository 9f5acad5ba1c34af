"""Reshapes an array of pages for a kernel, without a copy.

XLA's CPU back end puts a copy before a kernel's operand or a result, and drops it later unless it has been
fused with a reshape. So a call that does nothing stands between the two. It is a primitive, since `ffi_call`
would ask for a layout and get such a copy itself, and since barriers are removed before fusion.
"""

import jax
from jax.extend.core import Primitive
from jax.interpreters import mlir
from jaxtyping import Array

from infire_jax.kernels import repeatable

_keep = Primitive("keep_view")
_keep.def_abstract_eval(lambda array: array)
mlir.register_lowering(_keep, lambda _, array: [array])
mlir.register_lowering(
    _keep,
    jax.ffi.ffi_lowering("infire_keep", skip_ffi_layout_processing=True, operand_output_aliases={0: 0}),
    platform="cpu",
)


def viewed(array: Array, shape: tuple[int, ...]) -> Array:
    if array.shape == shape or repeatable.unsupported():
        return array.reshape(shape)
    return _keep.bind(array.reshape(shape))
