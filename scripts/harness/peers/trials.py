"""Finds a peer's fastest settings for a workload, by short runs."""

import contextlib
import itertools
import logging
import statistics
import time

from harness.peers.peer import Peer, Settings, decode
from infire_jax.bench.prose import Prose
from infire_jax.bench.workloads import Workload

logger = logging.getLogger("infire_jax")

PASSAGE = 125  # tokens that are really computed of a long context
LEAST_SECONDS = 1.5
LEAST_STEPS, MOST_STEPS = 5, 16


def best_settings(peer: Peer, workload: Workload, prose: Prose) -> Settings:
    """Takes the lists of choices one after another, and keeps the winner of each."""
    choices = peer.choices(workload)
    best = {name: value for each in choices for name, value in each[0].items()}
    trial(peer, Workload(1, 1, 1), best, prose)  # the weights' first reading is not the settings' fault
    speeds: dict[str, float] = {}

    def speed(settings: Settings) -> float:
        if (name := describe(settings)) not in speeds:
            speeds[name] = trial(peer, workload, settings, prose)
            logger.info("%s with %s: %.1f tokens/s", peer.name, name, speeds[name])
        return speeds[name]

    for each in choices:
        best = max(({**best, **choice} for choice in each), key=speed)
    return best


def trial(peer: Peer, workload: Workload, settings: Settings, prose: Prose) -> float:
    """Tokens a second at the best of a few runs, since a disturbance can only slow one down."""
    copies = max(1, workload.prompt_tokens // PASSAGE) if workload.repeats_prompt else 1
    with contextlib.closing(peer.open(workload, settings, copies)) as session:
        prompts, kept = next(workload.prompts(prose)), 0
        if copies > 1:
            session.imitate(prompts[0][:PASSAGE], copies)
            prompts, kept = [prompts[0][-1:]], copies * PASSAGE
        steps, end = min(workload.new_tokens, MOST_STEPS), time.perf_counter() + LEAST_SECONDS
        speeds: list[float] = []
        while not speeds or time.perf_counter() < end:
            session.rewind(kept)
            replies = decode(session, prompts, steps if speeds else min(steps, LEAST_STEPS))
            gaps = [b - a for a, b in itertools.pairwise(replies[0].times)]
            speeds.append(len(replies) / statistics.median(gaps) if gaps else workload.speed(replies))
    return max(speeds)


def describe(settings: Settings) -> str:
    return " ".join(f"{name}={value}" for name, value in settings.items())
