"""What a request returns. A stream's deltas have the same shape as a whole result."""

import dataclasses
import itertools
from collections.abc import Iterable, Sequence
from typing import TypeVar

from infire_jax.engine.contract import FinishReason

_Item = TypeVar("_Item")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Output:
    """One of a request's `n` samples, or in a stream the next piece of one.

    Attributes:
        index: Which sample.
        text: Without special tokens, and without the stop token or stop string that ended it.
        token_ids: Every new token, also those of the stop.
        finish_reason: "stop" or "length"; in a stream, None until the sample's last delta.
        logprobs: A float for each token, before any penalty, bias or temperature; None unless asked for.
        top_logprobs: For each token, the likeliest ids with their log-probabilities, likeliest first.
    """

    index: int
    text: str
    token_ids: list[int]
    finish_reason: FinishReason | None
    logprobs: list[float] | None = None
    top_logprobs: list[dict[int, float]] | None = None


@dataclasses.dataclass(frozen=True, kw_only=True)
class Usage:
    """The prompt counts once and the completions together. Cached tokens are among the prompt's."""

    prompt_tokens: int
    completion_tokens: int
    cached_tokens: int


@dataclasses.dataclass(frozen=True, kw_only=True)
class Result:
    """The answer to one prompt. `text`, `token_ids` and the like are those of `outputs[0]`.

    In a stream each delta has one output. Only the first delta has the `prompt_` fields, and only the last
    has `usage`. The prompt's first token has no log-probability, so both of its lists begin with None.
    """

    outputs: list[Output]
    seed: int
    usage: Usage | None = None
    prompt_token_ids: list[int] | None = None
    prompt_logprobs: list[float | None] | None = None
    prompt_top_logprobs: list[dict[int, float] | None] | None = None

    @property
    def index(self) -> int:
        return self.outputs[0].index

    @property
    def text(self) -> str:
        return self.outputs[0].text

    @property
    def token_ids(self) -> list[int]:
        return self.outputs[0].token_ids

    @property
    def finish_reason(self) -> FinishReason | None:
        return self.outputs[0].finish_reason

    @property
    def logprobs(self) -> list[float] | None:
        return self.outputs[0].logprobs

    @property
    def top_logprobs(self) -> list[dict[int, float]] | None:
        return self.outputs[0].top_logprobs


def join(deltas: Sequence[Result]) -> Result:
    """The whole result of a finished stream."""
    pieces = sorted((delta.outputs[0] for delta in deltas), key=lambda piece: piece.index)
    samples = itertools.groupby(pieces, key=lambda piece: piece.index)
    outputs = [_join_sample(list(sample)) for _, sample in samples]
    return dataclasses.replace(deltas[0], outputs=outputs, usage=deltas[-1].usage)


def _join_sample(pieces: list[Output]) -> Output:
    last = pieces[-1]
    return dataclasses.replace(
        last,
        text="".join(piece.text for piece in pieces),
        token_ids=_chain(piece.token_ids for piece in pieces),
        logprobs=None if last.logprobs is None else _chain(piece.logprobs for piece in pieces),
        top_logprobs=None if last.top_logprobs is None else _chain(piece.top_logprobs for piece in pieces),
    )


def _chain(lists: Iterable[list[_Item] | None]) -> list[_Item]:
    return [item for items in lists for item in items or ()]
