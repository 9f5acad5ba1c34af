"""Rounds a checkpoint's tensors to FP8 or MXFP4, and gives their values by the plain formula."""

from collections.abc import Callable

import ml_dtypes
import numpy as np

Tensors = dict[str, np.ndarray]

E4M3, E8M0 = ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e8m0fnu
E2M1 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6], np.float32)
MXFP4 = {"quant_method": "mxfp4", "modules_to_not_convert": ["model.layers.*.self_attn", "lm_head"]}


def fp8_config(block: tuple[int, int] = (128, 128), **others: object) -> dict[str, object]:
    return {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": list(block), **others}


def is_projection(name: str) -> bool:
    return "_proj" in name and not name.endswith("bias")


def to_fp8(
    tensors: Tensors,
    block: tuple[int, int] = (128, 128),
    chosen: Callable[[str], bool] = is_projection,
    scale_dtype: type = np.float32,
) -> tuple[Tensors, Tensors]:
    """The tensors with the chosen ones in FP8, and the same values in the tensors' own dtypes."""
    packed, plain, random = dict(tensors), dict(tensors), np.random.default_rng(0)
    for name in filter(chosen, tensors):
        weights = tensors[name].astype(np.float32)
        *members, rows, columns = weights.shape
        blocks = (*members, -(-rows // block[0]), -(-columns // block[1]))
        # The scales differ far more than real ones, so that a weight with its neighbour's is far off.
        scales = (np.abs(weights).max() / 224 * 2 ** random.uniform(0, 5, blocks)).astype(scale_dtype)
        each = scales.astype(np.float32).repeat(block[0], -2).repeat(block[1], -1)[..., :rows, :columns]
        packed[name], packed[f"{name}_scale_inv"] = (weights / each).astype(E4M3), scales
        plain[name] = (packed[name].astype(np.float32) * each).astype(tensors[name].dtype)
    return packed, plain


def to_mxfp4(tensors: Tensors) -> tuple[Tensors, Tensors]:
    """The same for gpt-oss's experts, which are [experts, in, out] until they are quantised."""
    packed, plain = dict(tensors), dict(tensors)
    for name in [name for name in tensors if name.endswith(("experts.gate_up_proj", "experts.down_proj"))]:
        weights = packed.pop(name).astype(np.float32).swapaxes(1, 2)
        groups = weights.reshape(*weights.shape[:2], -1, 32)
        powers = np.ceil(np.log2(np.abs(groups).max(-1, keepdims=True) / 6)).astype(int)
        codes = np.abs(np.ldexp(groups, -powers)[..., None] - E2M1).argmin(-1).astype(np.uint8)
        packed[f"{name}_blocks"] = np.ascontiguousarray(codes[..., 0::2] | codes[..., 1::2] << 4)
        packed[f"{name}_scales"] = (powers[..., 0] + 127).astype(np.uint8, order="C")
        values = np.ldexp(E2M1[codes], powers).reshape(weights.shape).swapaxes(1, 2)
        plain[name] = values.astype(tensors[name].dtype, order="C")
    return packed, plain
