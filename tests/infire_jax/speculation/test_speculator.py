"""The speculator and the scheduler, driven as the engine's loop drives them, with given costs of a step."""

import random
from collections import deque

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from infire_jax.contracts.cache_spec import FULL, CacheSpec
from infire_jax.contracts.engine import Request, Sampling
from infire_jax.runner.masks import Masks
from infire_jax.runner.penalties import Penalties
from infire_jax.scheduler.pages import PageAllocator
from infire_jax.scheduler.scheduler import Limits, Scheduler
from infire_jax.scheduler.sequence import Sequence
from infire_jax.speculation.lookup import Lookup
from infire_jax.speculation.speculator import Speculator
from tests.infire_jax.scheduler.test_scheduler import PAGE, groups_of, run_states


def roofline(tokens):
    """Up to four tokens cost as one."""
    return 0.06 * max(1, tokens / 4)


def run(scheduler, speculator, texts, cost=roofline):
    """Each text is a prompt and its reply. Returns the decode steps' sizes, and how many were launched ahead.

    A page's slot holds the whole prefix that its key and value would depend on.
    """
    whole = {
        Sequence(Request("", tuple(prompt), Sampling(len(reply), 0)), 0, print): prompt + reply
        for prompt, reply in texts
    }
    scheduler.add(*whole)
    slots, in_flight, sizes, ahead = {}, deque(), [], 0
    while (step := speculator.plan(in_flight, Penalties(), Masks())) or in_flight:
        feeds = False
        for chunk in step.chunks if step else ():
            fed = whole[chunk.sequence][: chunk.positions.stop - len(chunk.drafts)]
            feeds |= len(fed) > len(chunk.sequence.tokens)
            for table, pages in enumerate(chunk.sequence.pages):
                first = scheduler.kv_cache.groups.specs[table].first_seen(chunk.positions.start)
                for position in range(first, chunk.positions.stop):
                    place, held = (
                        (pages[position // PAGE], position % PAGE),
                        (table, [*fed, *chunk.drafts][: position + 1]),
                    )
                    if position in chunk.positions:
                        slots[place] = held
                    assert slots[place] == held
        if step:
            run_states(step.chunks, [whole[chunk.sequence] for chunk in step.chunks], slots)
            assert (
                step.decode
                or sum(len(each.positions) for each in step.chunks) <= scheduler.limits.batched_tokens
            )
        if step and step.decode:
            sizes.append(sum(len(chunk.positions) for chunk in step.chunks))
            ahead += feeds
        if not step or feeds or len(in_flight) >= scheduler.limits.in_flight:
            land(scheduler, speculator, in_flight.popleft(), whole, cost)
        in_flight.extend([step] if step else [])
    assert all(sequence.tokens == text for sequence, text in whole.items())
    return sizes, ahead


def land(scheduler, speculator, step, whole, cost):
    accepted = []
    for chunk in (chunk for chunk in step.chunks if chunk.final):
        sequence = chunk.sequence
        for place, draft in enumerate([*chunk.drafts, None]):
            if place:
                scheduler.accept_draft(sequence)
            if sequence.advance(whole[sequence][len(sequence.tokens)], None).finish_reason:
                scheduler.remove(sequence)
            if sequence.tokens[-1] != draft:
                break
        accepted.append(place)
    if step.decode:
        speculator.learn(step, accepted, cost(sum(len(chunk.positions) for chunk in step.chunks)))


@settings(max_examples=250)
@given(
    requests=st.lists(
        st.tuples(st.lists(st.integers(0, 1), min_size=1, max_size=16), st.integers(1, 16)),
        min_size=2,
        max_size=6,
    ),
    limits=st.builds(Limits, st.integers(1, 6), st.integers(1, 24), st.integers(1, 3), st.integers(1, 3)),
    spare_pages=st.integers(0, 6),
    spec=st.sampled_from([FULL, *map(CacheSpec, (2, 7)), *(CacheSpec(chunk=size) for size in (3, 8, 10))]),
    always=st.booleans(),
    recurrent=st.booleans(),
)
def test_no_rejected_draft_is_ever_attended_to_and_no_page_leaks(
    requests, limits, spare_pages, spec, always, recurrent
):
    def reply(text, count):
        return [] if not count else [token := hash(tuple(text)) % 2, *reply([*text, token], count - 1)]

    groups = groups_of([spec, spec, FULL], limits.batched_tokens, recurrent)
    scheduler = Scheduler(limits, PageAllocator(groups.pages_for(32) + spare_pages, PAGE), groups)
    texts = [(prompt, reply(prompt, count)) for prompt, count in requests]
    sizes, _ = run(scheduler, Speculator(scheduler, Lookup(), 5, 12, always), texts)
    assert scheduler.allocator.in_use == 0 and max(sizes, default=0) <= 12


def speed_up(texts, cost=roofline):
    """Over plain decoding, and the share of steps that were launched ahead."""
    scheduler = Scheduler(Limits(16, 4096), PageAllocator(4096, PAGE))
    sizes, ahead = run(scheduler, Speculator(scheduler, Lookup(), 15, 64, always=False), texts, cost)
    return (len(texts[0][1]) - 1) * cost(len(texts)) / sum(map(cost, sizes)), ahead / len(sizes)


def noise(seed, length, vocabulary=10**5):
    return random.Random(seed).choices(range(vocabulary), k=length)


def copied(seed, length=128):
    return noise(seed, length), noise(seed, length)


@pytest.mark.parametrize(
    ("texts", "cost"),
    [
        ([(noise(0, 200, 50), noise(1, 256, 50))], lambda tokens: 0.06 * tokens**0.5),
        ([copied(seed, 64) for seed in range(8)], roofline),
        ([copied(0)], lambda tokens: 0.06 * tokens),
    ],
    ids=["drafts miss", "the batch is large", "tokens are never free"],
)
def test_it_backs_off_and_launches_steps_ahead_again(texts, cost):
    ratio, ahead = speed_up(texts, cost)
    assert ratio > 0.95 and ahead > 0.7


def test_it_drafts_a_copy_and_takes_it_up_again_after_a_long_run_of_misses():
    assert speed_up([copied(0)])[0] > 3
    prompt = noise(0, 200, 50)
    assert speed_up([(prompt, noise(1, 200, 50) + prompt)])[0] > 1.5
