"""The contract of a KV transfer from a prefill to a decode instance, over any transport. It needs no JAX.

The decode instance leads. It reserves a sequence's pages, and only then asks for the keys and values of every
token but the last, which it computes itself as an ordinary decode step. So KV never waits for room, the
prefill instance samples nothing, and a preempted or resumed sequence is fetched like a new one.
"""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any, Literal, Protocol, TypeAlias

from infire_jax.contracts.engine import Score

Role: TypeAlias = Literal["both", "prefill", "decode"]

BLOCK_TOKENS = 128  # a multiple of every page size


@dataclasses.dataclass(frozen=True)
class LayerLayout:
    """The shape of one layer's keys and values, of its indexer's keys, or of a part of its state."""

    heads: int
    dim: int  # as the pool pads it
    dtype: str
    state: bool = False


@dataclasses.dataclass(frozen=True)
class KVLayout:
    """The KV layout that both ends of a transfer must share. Their shardings may differ."""

    fingerprint: str  # of the model's config and a sample of its weights
    page_size: int
    layers: tuple[LayerLayout, ...]  # those that keep a cache of their own


@dataclasses.dataclass(frozen=True)
class PrefillJob:
    request_id: str
    token_ids: tuple[int, ...]  # at least two
    start: int  # the decode instance holds the KV before this position, which begins a page
    prompt_logprobs: int | None = None  # if set, score every token but the first
    cache_scope: bytes = b""  # that of the request


@dataclasses.dataclass(frozen=True)
class KVBlock:
    """The KV of up to `BLOCK_TOKENS` adjacent positions. `start` begins a page."""

    start: int
    stop: int
    # For each layer [BLOCK_TOKENS / page_size, kv_heads, 2, page_size, head_dim], with zeros from `stop`
    # on. JAX's or NumPy's arrays, of the layout's dtype or of unsigned integers that hold its bits. None
    # for a layer whose window or chunk has left the whole block behind. A part of a recurrent state is
    # [1, heads, dim] in a transfer's last block, and None in the others.
    layers: Sequence[Any]


@dataclasses.dataclass(frozen=True)
class Prefilled:
    cached_tokens: int
    prompt_scores: tuple[Score, ...] = ()


class Transfer(Protocol):
    def __iter__(self) -> Iterator[KVBlock | Prefilled]:
        """Yield the blocks from the job's start to its last token, in order, and then one `Prefilled`.

        An `InfireError` ends it early. The prefill instance runs only a few blocks ahead of its reader.
        """

    def cancel(self) -> None:
        """Free the sender's pages, and end the iteration. Safe from any thread, at any time; never waits."""


class KVConnector(Protocol):
    """A source of KV that was computed outside an engine's own mesh: another mesh, or a prefill worker."""

    def load(self, job: PrefillJob) -> Transfer:
        """Start to bring a job's KV. It is called on the engine's thread, so it must return at once."""
