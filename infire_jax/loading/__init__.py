"""The one way from a model's name to its parameters on devices: `ModelSource`, and then `OpenModel`.

Loading streams: read a parameter, cut it, encode each shard on its device, drop it. The dense model never
exists whole. A parameter's arrays are its shards' arrays joined along axis 0, so under `shard_map` each
device sees just what was encoded for it.
"""

from infire_jax.loading.inventory import check_tensors, declared
from infire_jax.loading.model import ModelSource, OpenModel, StagePlacement
from infire_jax.loading.stages import abstract_stage, bytes_of, report_dense
from infire_jax.loading.text_tensors import TextTensors

__all__ = [
    "ModelSource",
    "OpenModel",
    "StagePlacement",
    "TextTensors",
    "abstract_stage",
    "bytes_of",
    "check_tensors",
    "declared",
    "report_dense",
]
