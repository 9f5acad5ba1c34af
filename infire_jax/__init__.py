"""LLM inference on JAX from losslessly compressed weights.

The names below are the public API. Each is imported on first use, so that `Client` never loads JAX.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from infire_jax.bundle import compress, export, inspect, verify
    from infire_jax.client import Client
    from infire_jax.contracts.engine import EngineStats, Memory, Span, StageReport
    from infire_jax.errors import (
        CheckpointError,
        ConfigError,
        ContextLengthExceeded,
        InfireError,
        InvalidRequest,
        Overloaded,
        Unauthenticated,
        Unavailable,
    )
    from infire_jax.frontend.params import SamplingParams
    from infire_jax.frontend.results import Output, Result, ToolCall, Usage
    from infire_jax.llm import LLM
    from infire_jax.research import Activations, Model, load_model
    from infire_jax.training.run import Finetuning, finetune
    from infire_sharding import MeshSpec, ShardingSpec

__all__ = [
    "LLM",
    "Activations",
    "CheckpointError",
    "Client",
    "ConfigError",
    "ContextLengthExceeded",
    "EngineStats",
    "Finetuning",
    "InfireError",
    "InvalidRequest",
    "Memory",
    "MeshSpec",
    "Model",
    "Output",
    "Overloaded",
    "Result",
    "SamplingParams",
    "ShardingSpec",
    "Span",
    "StageReport",
    "ToolCall",
    "Unauthenticated",
    "Unavailable",
    "Usage",
    "compress",
    "export",
    "finetune",
    "inspect",
    "load_model",
    "verify",
]

_EXPORTS = {
    ".bundle": ("compress", "export", "inspect", "verify"),
    ".client": ("Client",),
    ".contracts.engine": ("EngineStats", "Memory", "Span", "StageReport"),
    ".errors": (
        "CheckpointError",
        "ConfigError",
        "ContextLengthExceeded",
        "InfireError",
        "InvalidRequest",
        "Overloaded",
        "Unauthenticated",
        "Unavailable",
    ),
    ".frontend.params": ("SamplingParams",),
    ".frontend.results": ("Output", "Result", "ToolCall", "Usage"),
    ".llm": ("LLM",),
    ".research": ("Activations", "Model", "load_model"),
    ".training.run": ("Finetuning", "finetune"),
    "infire_sharding": ("MeshSpec", "ShardingSpec"),
}


def __getattr__(name: str) -> Any:
    for module, names in _EXPORTS.items():
        if name in names:
            return getattr(importlib.import_module(module, __name__), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
