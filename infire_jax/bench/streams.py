"""Times requests to an `LLM` or a `Client` as their callers see them: each is a stream, on a thread."""

import contextlib
import threading
import time
from collections.abc import Sequence
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from typing import Any

from infire_jax.bench.workloads import Prompts, Reply
from infire_jax.frontend.blocking import BlockingApi
from infire_jax.frontend.params import SamplingParams


def stream_all(
    model: BlockingApi[Any], prompts: Prompts, count: int, arrivals: Sequence[float] | None = None
) -> list[Reply]:
    """Stream all prompts, as a `Runner` does.

    `arrivals` are seconds from now, in order; by default all are 0. A request counts from when it was due, so
    a caller that falls behind hides no waiting.
    """
    params, over = SamplingParams(max_tokens=count, temperature=0, ignore_eos=True), threading.Event()

    def read(prompt: list[int], due: float) -> Reply:
        reply = Reply(due, [], [])
        try:
            with contextlib.closing(model.stream(prompt, params)) as deltas:
                for delta in deltas:
                    reply.times.extend([time.perf_counter()] * len(delta.token_ids))
                    reply.token_ids.extend(delta.token_ids)
                    if over.is_set():
                        break
        except Exception:
            over.set()
            raise
        return reply

    start, readers = time.perf_counter(), []
    with ThreadPoolExecutor(len(prompts), "bench") as threads:
        try:
            for prompt, offset in zip(prompts, arrivals or [0] * len(prompts), strict=True):
                if over.wait(start + offset - time.perf_counter()):
                    break
                readers.append(threads.submit(read, prompt, start + offset))
            wait(readers, return_when=FIRST_EXCEPTION)
        finally:
            over.set()
    return [reader.result() for reader in readers]
