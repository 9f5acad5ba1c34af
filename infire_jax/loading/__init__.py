"""From a checkpoint's tensors to a model's parameters on devices.

Loading streams: read a parameter, cut it, encode each shard on its device, drop it. The dense model never
exists whole. A parameter's arrays are its shards' arrays joined along axis 0, so under `shard_map` each
device sees just what was encoded for it.
"""

from infire_jax.loading.inventory import check_tensors, declared, dtype_of, resolve_tying, stored_bytes
from infire_jax.loading.stages import abstract_stage, bytes_of, load_stage
from infire_jax.loading.text_tensors import TextTensors

__all__ = [
    "TextTensors",
    "abstract_stage",
    "bytes_of",
    "check_tensors",
    "declared",
    "dtype_of",
    "load_stage",
    "resolve_tying",
    "stored_bytes",
]
