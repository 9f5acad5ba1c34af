"""Puts an adapter and a base model together, before any weight is loaded."""

import dataclasses
from collections.abc import Mapping

import numpy as np

from infire_jax.checkpoint import TensorInfo, TensorSource
from infire_jax.errors import CheckpointError
from infire_jax.layers.stored import LORA_A, LORA_B
from infire_jax.loading import OpenModel
from infire_jax.loading.inventory import some
from infire_jax.lora.adapter import Adapter
from infire_jax.lora.base import check_base, other_base
from infire_jax.models import Decoder
from infire_jax.models.projections import ADAPTABLE, projections
from infire_sharding import Partition


def check_fit(adapter: Adapter, model: OpenModel) -> None:
    """Refuse an adapter that is for another base, or adapts what cannot be adapted."""
    name, tensors = model.name, model.base
    check_base(adapter, name, tensors)
    known = projections(Decoder(model.config, Partition()))
    if unknown := [module for module in adapter.factors if module not in known]:
        if f"{unknown[0]}.weight" in tensors.infos or ".experts" in unknown[0] or unknown[0] == "lm_head":
            raise CheckpointError(
                f"the adapter {adapter.source} adapts {some(unknown)}, which is not implemented; {ADAPTABLE}"
            )
        raise CheckpointError(f"{other_base(adapter, name)}, which has no {some(unknown)}")
    for module, each in adapter.factors.items():
        if (shape := (len(each.b), each.a.shape[1])) != known[module].shape:
            raise CheckpointError(
                f"{other_base(adapter, name)}, whose {module} is {known[module].shape} rather than {shape}"
            )


def adapted(adapter: Adapter, model: OpenModel) -> OpenModel:
    """A model that declares the factors as further parameters, and whose tensors seem to hold them."""
    check_fit(adapter, model)
    sizes = tuple((module, each.rank, each.scale) for module, each in adapter.factors.items())
    config = dataclasses.replace(model.config, low_rank=sizes)
    return dataclasses.replace(model, config=config, tensors=_WithFactors(model.base, adapter))


class _WithFactors:
    def __init__(self, base: TensorSource, adapter: Adapter) -> None:
        self._base = base
        self._factors = {
            module + suffix: matrix
            for module, each in adapter.factors.items()
            for suffix, matrix in ((LORA_A, each.a), (LORA_B, each.b))
        }
        own = {name: TensorInfo(matrix.shape, matrix.dtype) for name, matrix in self._factors.items()}
        self.infos: Mapping[str, TensorInfo] = {**base.infos, **own}

    def read(self, name: str, rows: slice = slice(None), out: np.ndarray | None = None) -> np.ndarray:
        if name not in self._factors:
            return self._base.read(name, rows, out)
        return np.positive(self._factors[name][rows], out)

    def close(self) -> None:
        self._base.close()
