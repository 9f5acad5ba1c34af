"""One sample of a request, as the scheduler tracks it."""

import dataclasses
import functools
from typing import NamedTuple

from infire_jax.contracts.engine import FinishReason, Request, Sampling, Score, Sink, TokenEvent
from infire_jax.contracts.kv_transfer import KVConnector


@dataclasses.dataclass(eq=False)
class Sequence:
    """One sample's tokens and pages.

    Steps are launched before the results of earlier ones are read, so `computed` and `length` count what has
    been launched, and `tokens` holds what has been read. Drafts count only once they are accepted.
    """

    request: Request
    index: int
    sink: Sink
    connector: KVConnector | None = None  # its KV is computed elsewhere
    exported: bool = False  # it is decoded elsewhere, from its last token on
    length: int = dataclasses.field(init=False)
    computed: int = 0  # tokens whose keys and values are in `pages`
    decoding: bool = False  # prefill is over; a preemption starts it again
    pages: list[list[int]] = dataclasses.field(default_factory=list)  # its tables, while it runs
    page_keys: list[bytes] = dataclasses.field(default_factory=list)  # of the whole pages known so far
    published: int = 0  # pages that have been offered to the prefix cache
    cached_tokens: int | None = None  # found there at the first admission
    scored: int = 0  # prompt positions whose next token has been scored
    prompt_scores: list[Score] = dataclasses.field(default_factory=list)
    last_step: int = -1
    ended: bool = False

    def __post_init__(self) -> None:
        self.length = len(self.request.prompt_ids) + len(self.request.resumed) - self.exported

    @functools.cached_property
    def tokens(self) -> list[int]:
        """Its own copy of the prompt, and the reply. It is made on first use, so not while it is queued."""
        return [*self.request.prompt_ids, *self.request.resumed]

    @property
    def sampling(self) -> Sampling:
        return self.request.sampling

    @property
    def prompt_length(self) -> int:
        return len(self.request.prompt_ids)

    @property
    def unread(self) -> bool:
        """Whether its last token is still in flight."""
        return len(self.tokens) < self.length

    @property
    def wants_token(self) -> bool:
        """Whether it needs another token. Where max_tokens is 0, one is computed to carry the result."""
        return self.length - self.prompt_length < max(self.sampling.max_tokens, 1)

    @property
    def unscored(self) -> range:
        """The positions whose logits are still needed for the prompt's log-probabilities."""
        if self.sampling.prompt_logprobs is None or self.request.resumed:
            return range(0)
        return range(self.scored, self.prompt_length - 1)

    def advance(self, token: int | None, score: Score | None) -> TokenEvent:
        """Take the next token, or None where the request only scores its prompt."""
        first = len(self.tokens) == self.prompt_length
        if token is not None:
            self.tokens.append(token)
        reason: FinishReason | None = None
        if token in self.sampling.stop_ids:
            reason = "stop"
        elif len(self.tokens) - self.prompt_length == self.sampling.max_tokens:
            reason = "length"
        scores = tuple(self.prompt_scores) if first and self.sampling.prompt_logprobs is not None else None
        return TokenEvent(self.index, token, score, reason, scores, (self.cached_tokens or 0) if first else 0)


class Row(NamedTuple):
    """A row of logits. It follows the tokens of a sequence, which have all been read, and then `drafts`."""

    sequence: Sequence
    drafts: tuple[int, ...] = ()

    @property
    def position(self) -> int:
        """The position of the token that it yields."""
        return len(self.sequence.tokens) + len(self.drafts)
