"""Finds a model's files and reads its tensors, on the host and without JAX."""

from pathlib import Path

from infire_jax.checkpoint.files import read_json
from infire_jax.checkpoint.hub import locate
from infire_jax.checkpoint.safetensors import Safetensors
from infire_jax.checkpoint.source import TensorInfo, TensorSource, aligned_empty

__all__ = ["TensorInfo", "TensorSource", "aligned_empty", "locate", "open_tensors", "read_json"]


def open_tensors(folder: str | Path) -> TensorSource:
    """The tensors in a folder that `locate` returned."""
    return Safetensors(Path(folder))
