"""An engine's tokens a second, with steps of one size."""

import dataclasses
import queue
import random
import time
from collections.abc import Sequence
from typing import Literal

from infire_jax.contracts.engine import Request, Sampling, TokenEngine, TokenEvent

DECODE_STEPS = 32
LEAST_PREFILL_SECONDS = 0.25


@dataclasses.dataclass(frozen=True, order=True)
class Workload:
    phase: Literal["decode", "prefill"]
    batch: int  # sequences in a step of decode, and tokens in a step of prefill

    def tokens_per_second(self, engine: TokenEngine) -> float:
        """Measure the engine's speed. The first call also compiles, so its answer is to be dropped."""
        return self._decode(engine) if self.phase == "decode" else self._prefill(engine)

    def _decode(self, engine: TokenEngine) -> float:
        """The speed of decode, from when the last sequence has left prefill."""
        steps = min(DECODE_STEPS, engine.info.max_model_len - 2)
        events = run(engine, [request(engine, 1, Sampling(steps + 1, seed=0, temperature=0, n=self.batch))])
        firsts = {event.index: place for place, (_, event) in reversed(list(enumerate(events)))}
        start = max(firsts.values())
        return (len(events) - 1 - start) / (events[-1][0] - events[start][0])

    def _prefill(self, engine: TokenEngine) -> float:
        count = -(-self.batch // (engine.info.max_model_len - 1))
        tokens, start = 0, time.perf_counter()
        while (seconds := time.perf_counter() - start) < LEAST_PREFILL_SECONDS:
            once = Sampling(max_tokens=1, seed=0, temperature=0)
            run(engine, [request(engine, self.batch // count, once) for _ in range(count)])
            tokens += self.batch // count * count
        return tokens / seconds


def request(engine: TokenEngine, length: int, sampling: Sampling) -> Request:
    """A request with a new prompt, which no prefix cache holds."""
    return Request("measure", tuple(random.choices(range(engine.info.vocab_size), k=length)), sampling)


def run(engine: TokenEngine, requests: Sequence[Request]) -> list[tuple[float, TokenEvent]]:
    """Every event of the requests, with the time at which the engine sent it."""
    inbox: queue.SimpleQueue[tuple[float, TokenEvent | Exception]] = queue.SimpleQueue()
    for each in requests:
        engine.submit(each, lambda event: inbox.put((time.perf_counter(), event)))
    events, unfinished = [], sum(each.sampling.n for each in requests)
    while unfinished:
        sent, event = inbox.get()
        if isinstance(event, Exception):
            raise event
        events.append((sent, event))
        unfinished -= event.finish_reason is not None
    return events
