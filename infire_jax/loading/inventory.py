"""Compares the tensors that a model declares with those that a checkpoint has, before any is loaded."""

import dataclasses
import logging
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from infire_jax.checkpoint import TensorInfo, TensorSource
from infire_jax.errors import CheckpointError
from infire_jax.layers.stored import Stored, StoredStack
from infire_jax.models import Decoder, ModelConfig
from unweight.formats import WeightFormat

logger = logging.getLogger("infire_jax")

REDUNDANT = ("inv_freq", f"{ModelConfig.head_name}.weight", ".weight_shape")
QUANTISED = (
    *(".weight_packed", ".weight_scale", ".weight_scale_inv"),
    *(".weight_zero_point", ".weight_g_idx", ".qweight"),
    *("_proj_blocks", "_proj_scales", "_proj_scale_inv", ".input_scale", ".activation_scale"),
)


def declared(model: Decoder) -> list[Stored | StoredStack]:
    return jax.tree.leaves(model)


def instances(kind: Any, tree: Any) -> list[Any]:
    """The outermost nodes of a pytree that are of this kind."""
    leaves = jax.tree.leaves(tree, is_leaf=lambda node: isinstance(node, kind))
    return [leaf for leaf in leaves if isinstance(leaf, kind)]


def stored_bytes(stored: Stored | StoredStack, tensors: TensorSource) -> int:
    return sum(tensors.infos[name].nbytes for name in stored.shapes)


def resolve_tying(config: ModelConfig, tensors: TensorSource) -> ModelConfig:
    """The config with the names under which the checkpoint holds its embedding and head.

    A tied checkpoint may hold either name, or both. If the two differ, transformers unties them.
    """
    embedding, head = f"{config.embedding_name}.weight", f"{ModelConfig.head_name}.weight"
    if config.head_name != config.embedding_name or head not in tensors.infos:
        return config
    if embedding not in tensors.infos:
        return dataclasses.replace(
            config, embedding_name=ModelConfig.head_name, head_name=ModelConfig.head_name
        )
    blocks = (slice(start, start + 4096) for start in range(0, config.vocab_size, 4096))
    if tensors.infos[head] == tensors.infos[embedding] and all(
        tensors.read(head, rows).tobytes() == tensors.read(embedding, rows).tobytes() for rows in blocks
    ):
        return config
    logger.warning("tie_word_embeddings is set, but %s differs from the embedding, so it is used", head)
    return dataclasses.replace(config, head_name=ModelConfig.head_name)


def resolve_storage(config: ModelConfig, tensors: TensorSource) -> ModelConfig:
    """The config with the checkpoint's own word on which matrices are quantised, and where experts lie."""
    storage = dataclasses.replace(config.storage, tensors=frozenset(tensors.infos))
    return dataclasses.replace(config, storage=storage)


def check_tensors(model: Decoder, tensors: TensorSource, draft_layers: int = 0) -> int:
    """Find every fault before a weight is read. Returns the bytes of the tensors that the model uses.

    `draft_layers` follow the model's own, for multi-token prediction, and are not needed.
    """
    shapes = {name: shape for stored in declared(model) for name, shape in stored.shapes.items()}
    drafts = tuple(f"model.layers.{model.layers.stop + layer}." for layer in range(draft_layers))
    # A layer that reads another's cache may still have been saved with projections for keys and values.
    borrowed = tuple(
        f"model.layers.{layer}.self_attn.{part}_"
        for layer, spec in zip(model.layers, model.cache_specs, strict=True)
        if spec.source is not None
        for part in "kv"
    )
    unused = [name for name in tensors.infos if name not in shapes and not name.endswith(REDUNDANT)]
    unused = [name for name in unused if not name.startswith(drafts + borrowed)]
    with_their_codes = {f"{name}_scale_inv" for name in unused}  # of a matrix that is not needed at all
    if quantised := [name for name in unused if name.endswith(QUANTISED) and name not in with_their_codes]:
        raise CheckpointError(
            f"the tensor {some(quantised)} belongs to a quantisation that is not implemented,"
            " or that config.json does not declare; block-scaled FP8 is, and INT4 or MXFP4 for routed experts"
        )
    if missing := [name for name in shapes if name not in tensors.infos]:
        raise CheckpointError(f"the checkpoint lacks the tensor {some(missing)}")
    for stored in declared(model):
        for name in stored.shapes:
            check_tensor(name, tensors.infos[name], shapes[name], stored.format)
    if unused:
        logger.warning("config.json has no use for the tensor %s", some(unused))
    return sum(tensors.infos[name].nbytes for name in shapes)


def check_tensor(name: str, info: TensorInfo, shape: tuple[int, ...], format: WeightFormat) -> None:
    part = max((part for part in format.parts if name.endswith(part.suffix)), key=lambda it: len(it.suffix))
    found, wanted = info.declared[0], [TensorInfo((), dtype).declared[0] for dtype in part.dtypes]
    if found not in wanted:
        implemented = f"{', '.join(wanted[:-1])} and {wanted[-1]} are" if wanted[1:] else f"{wanted[0]} is"
        if found == "F8_E4M3" and part.dtype is None:
            implemented += f", and FP8 with a quantization_config and a tensor {name}_scale_inv"
        raise CheckpointError(f"the tensor {name} is {found}, which is not implemented; {implemented}")
    if info.shape != shape:
        raise CheckpointError(
            f"the tensor {name} has the shape {info.shape}, but config.json implies {shape}"
        )


def some(names: Sequence[str]) -> str:
    return names[0] + (f" and {len(names) - 1} more" if len(names) > 1 else "")


def dtype_of(stored: Stored | StoredStack, tensors: TensorSource) -> np.dtype:
    """The dtype of a parameter's weights. float32 holds any mixture exactly."""
    if stored.format.dtype is not None:
        return stored.format.dtype
    dtypes = {tensors.infos[name].dtype for name in stored.shapes}
    return dtypes.pop() if len(dtypes) == 1 else np.dtype(np.float32)
