"""Finds a model's files and reads its tensors on the host, from safetensors or a bundle."""

from pathlib import Path

from infire_jax.checkpoint.files import read_json, read_model_settings
from infire_jax.checkpoint.hub import commit_of, is_folder, locate, resolve
from infire_jax.checkpoint.manifest import holds_bundle
from infire_jax.checkpoint.safetensors import Safetensors
from infire_jax.checkpoint.source import Checkpoint, TensorInfo, TensorSource, aligned_empty

__all__ = [
    "TensorInfo",
    "TensorSource",
    "aligned_empty",
    "commit_of",
    "is_folder",
    "locate",
    "open_tensors",
    "read_json",
    "read_model_settings",
    "resolve",
]


def open_tensors(folder: str | Path) -> Checkpoint:
    """The tensors in a folder that `locate` returned."""
    folder = Path(folder)
    if not holds_bundle(folder):
        return Safetensors(folder)
    from infire_jax.checkpoint.bundle import Bundle  # `unweight` brings JAX with it

    return Bundle(folder)
