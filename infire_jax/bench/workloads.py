"""The benchmark's workloads. Every engine is a `Runner`, so one formula gives the speed of all."""

import dataclasses
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import TypeAlias

from infire_jax.bench.prose import Prose

SHORT_PROMPT = 16

Prompts: TypeAlias = Sequence[list[int]]


@dataclasses.dataclass(frozen=True)
class Reply:
    """When a request was due, and when each of its tokens came, by `time.perf_counter`."""

    sent: float
    times: list[float]
    token_ids: list[int]


Runner: TypeAlias = Callable[[Prompts, int], list[Reply]]
"""Continues all the prompts at once, greedily, by so many tokens."""


@dataclasses.dataclass(frozen=True)
class Workload:
    requests: int
    prompt_tokens: int
    new_tokens: int
    repeats_prompt: bool = False  # so that only the first round pays for a long one

    def prompts(self, prose: Prose) -> Iterator[Prompts]:
        """The prompts of each round, without end."""
        fresh = ([prose.take(self.prompt_tokens) for _ in range(self.requests)] for _ in itertools.count())
        return itertools.repeat(next(fresh)) if self.repeats_prompt else fresh

    def speed(self, replies: Sequence[Reply]) -> float:
        """Tokens a second: of prefill with one new token, and else of decode once every request has begun."""
        if self.new_tokens == 1:
            return self.requests * self.prompt_tokens / duration(replies)
        start, end = max(reply.times[0] for reply in replies), max(reply.times[-1] for reply in replies)
        return sum(moment > start for reply in replies for moment in reply.times) / (end - start)


def standard(
    new_tokens: int = 32, prompt_tokens: int = 512, context: int = 4000, requests: int = 16
) -> dict[str, Workload]:
    return {
        "decode": Workload(1, SHORT_PROMPT, new_tokens),
        "context": Workload(1, context, new_tokens, repeats_prompt=True),
        "prefill": Workload(1, prompt_tokens, 1),
        "batch": Workload(requests, SHORT_PROMPT, new_tokens),
    }


def duration(replies: Sequence[Reply]) -> float:
    return max(reply.times[-1] for reply in replies) - min(reply.sent for reply in replies)


def throughput(replies: Sequence[Reply]) -> float:
    """New tokens a second, from the first request to the last token."""
    return sum(len(reply.times) for reply in replies) / duration(replies)
