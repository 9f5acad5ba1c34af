"""Which matmuls an engine will run: what the start-up check checks and the tuner tunes."""

import contextlib
import contextvars
import dataclasses
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from infire_jax.engine.config import EngineConfig
from infire_jax.engine.inputs import Buckets
from infire_jax.layers.linear import Stacked
from infire_jax.layers.low_rank import LowRank
from infire_jax.models import Decoder
from unweight import Packed, Stack
from unweight.backend import Backend
from unweight.packed import Layout, Shape


@dataclasses.dataclass(frozen=True)
class Use:
    """One device's shard of a matrix, and the batch sizes that meet it."""

    shape: Shape
    dtype: np.dtype
    layout: Layout
    batches: tuple[int, ...] = ()

    def __str__(self) -> str:
        return f"{self.shape[0]}x{self.shape[1]}"


@dataclasses.dataclass(frozen=True)
class StackUse(Use):
    """One device's `count` members of a stack. A batch is the rows of all members together."""

    count: int = 1

    def __str__(self) -> str:
        return f"{self.count}x{super().__str__()}{' INT4' if self.layout.quantized else ''}"


@dataclasses.dataclass(frozen=True)
class Survey:
    """The matmuls of one mesh, with the untuned back end that is to run them and one of its devices."""

    backend: Backend
    device: jax.Device
    uses: list[Use]


_surveys: contextvars.ContextVar[list[Survey]] = contextvars.ContextVar("surveys")


@contextlib.contextmanager
def surveying() -> Iterator[list[Survey]]:
    """Collects what the engines that start in this block report. Only a start knows how it cuts a model."""
    surveys: list[Survey] = []
    token = _surveys.set(surveys)
    try:
        yield surveys
    finally:
        _surveys.reset(token)


def report(survey: Survey) -> None:
    _surveys.get([]).append(survey)


def step_sizes(config: EngineConfig) -> Buckets:
    """For its `rows` and `tokens`, which do not depend on the pages."""
    return Buckets(config.decode_tokens, config.max_num_batched_tokens)


def matmuls(config: EngineConfig, whole: Decoder) -> list[Use]:
    """Each distinct one that is not left to XLA. The head sees one row of a sequence at a time."""
    steps = step_sizes(config)
    batches: dict[Use, set[int]] = {}
    head = whole.embedding if whole.head is None else whole.head
    for part, sizes in ((whole.blocks, (*steps.rows, *steps.tokens)), (head, steps.rows)):
        for matrix in instances(Packed, part):
            if matrix.backend.has_kernel(matrix.layout):
                batches.setdefault(Use(matrix.shape, matrix.dtype, matrix.layout), set()).update(sizes)
    return [dataclasses.replace(use, batches=tuple(sorted(sizes))) for use, sizes in batches.items()]


def grouped_matmuls(config: EngineConfig, whole: Decoder) -> list[StackUse]:
    """Each distinct one that is not left to XLA. They are checked, but not tuned."""
    steps, uses = step_sizes(config), []
    for layer in instances(Stacked, whole.blocks):
        stack: Stack = layer.weight.get_value()
        if stack.backend.has_grouped_kernel(stack.layout):
            rows = sorted({layer.rows_a_token * tokens for tokens in (*steps.rows, *steps.tokens)})
            uses.append(StackUse(stack.shape, stack.dtype, stack.layout, tuple(rows), stack.count))
    return list(dict.fromkeys(uses))


def lookups(whole: Decoder) -> list[Use]:
    return [Use(matrix.shape, matrix.dtype, matrix.layout) for matrix in matrices(whole.embedding)]


def matrices(part: Any) -> list[Packed | Stack]:
    """The model's own, and not an adapter's."""
    return [each for each in instances(Packed | Stack | LowRank, part) if not isinstance(each, LowRank)]


def instances(kind: Any, tree: Any) -> list[Any]:
    leaves = jax.tree.leaves(tree, is_leaf=lambda node: isinstance(node, kind))
    return [leaf for leaf in leaves if isinstance(leaf, kind)]
