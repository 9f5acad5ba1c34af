"""The scheduler, driven as the engine's loop drives it, against a model of what the pages hold."""

from collections import deque

from hypothesis import given, settings
from hypothesis import strategies as st

from infire_jax.engine.contract import Request, Sampling
from infire_jax.engine.pages import PageAllocator
from infire_jax.engine.paging import Paging
from infire_jax.engine.scheduler import Limits, Scheduler
from infire_jax.engine.sequence import Sequence

PAGE = 4


def sequence_of(prompt, max_tokens, prompt_logprobs=None):
    return Sequence(
        Request("", tuple(prompt), Sampling(max_tokens, 0, prompt_logprobs=prompt_logprobs)), 0, print
    )


def next_token(context):
    return hash(tuple(context)) % 3


def run(scheduler, sequences, cancels=(), slots=None):
    """Returns the steps. A page's slot holds the whole prefix that its key and value would depend on."""
    for sequence in sequences:
        scheduler.add(sequence)
    slots = {} if slots is None else slots
    texts, in_flight, steps = {each: list(each.tokens) for each in sequences}, deque(), []
    while (step := scheduler.plan([earlier for earlier, _ in in_flight])) or in_flight:
        feeds = False
        if step:
            steps.append(step)
            assert len(step.chunks) <= scheduler.limits.sequences
            assert (
                step.decode
                or sum(len(chunk.positions) for chunk in step.chunks) <= scheduler.limits.batched_tokens
            )
            for chunk in step.chunks:
                if chunk.positions.stop > len(chunk.sequence.tokens):
                    assert chunk.sequence in in_flight[0][1]
                    feeds = True
                for position in chunk.positions:
                    for table, pages in enumerate(chunk.sequence.pages):
                        slots[pages[position // PAGE], position % PAGE] = (
                            table,
                            texts[chunk.sequence][: position + 1],
                        )
            tokens = {}
            for chunk in step.chunks:
                text = texts[chunk.sequence]
                for table, pages in enumerate(chunk.sequence.pages):
                    size = scheduler.tables.paging.chunks[table] or 1000
                    assert sum(map(bool, pages)) <= size // PAGE + 2 * bool(size % PAGE)
                    for position in range(chunk.positions.start // size * size, chunk.positions.stop):
                        assert slots[pages[position // PAGE], position % PAGE] == (
                            table,
                            text[: position + 1],
                        )
                if chunk.final:
                    text.append(tokens.setdefault(chunk.sequence, next_token(text)))
        if not step or feeds or len(in_flight) >= scheduler.limits.in_flight:
            for sequence, token in in_flight.popleft()[1].items():
                if (
                    not sequence.ended
                    and sequence.advance(token if sequence.sampling.max_tokens else None, None).finish_reason
                ):
                    scheduler.remove(sequence)
        if step:
            in_flight.append((step, tokens))
        for when, which in cancels:
            if when == len(steps):
                scheduler.remove(sequences[which % len(sequences)])
    return steps


@settings(max_examples=500)
@given(
    requests=st.lists(
        st.tuples(
            st.lists(st.integers(0, 1), min_size=1, max_size=20),
            st.integers(0, 12),
            st.sampled_from([None, 0]),
        ),
        min_size=1,
        max_size=8,
    ),
    limits=st.builds(Limits, st.integers(1, 6), st.integers(1, 24), st.integers(1, 3), st.integers(1, 3)),
    spare_pages=st.integers(0, 8),
    chunk=st.sampled_from([None, None, 3, 4, 8, 10]),
    cancels=st.lists(st.tuples(st.integers(1, 20), st.integers(0, 7)), max_size=2),
)
def test_every_request_ends_on_its_own_context_and_no_page_leaks(
    requests, limits, spare_pages, chunk, cancels
):
    paging = Paging.of(PAGE, [chunk, chunk, None])
    pages = paging.pages_for(32) + spare_pages
    scheduler, sequences = (
        Scheduler(limits, PageAllocator(pages, PAGE), paging),
        [sequence_of(*each) for each in requests],
    )
    steps = run(scheduler, sequences, cancels)
    assert (scheduler.running, list(scheduler.waiting), scheduler.allocator.in_use) == ([], [], 0)
    assert sorted(scheduler.allocator.acquire(pages)) == list(range(1, pages + 1))
    cancelled = {sequences[which % len(sequences)] for _, which in cancels}
    for sequence in set(sequences) - cancelled:
        assert len(sequence.tokens) == sequence.prompt_length + sequence.sampling.max_tokens
        chunks = [chunk for step in steps for chunk in step.chunks if chunk.sequence is sequence]
        assert all(position in chunk.positions for chunk in chunks for position in chunk.scored)
        wanted = 0 if sequence.sampling.prompt_logprobs is None else sequence.prompt_length - 1
        assert [position for chunk in chunks for position in chunk.scored] == list(range(wanted))


def test_a_running_stream_gets_a_token_in_every_step_of_a_long_prompt():
    steps = run(
        Scheduler(Limits(4, 8), PageAllocator(64, PAGE)), [sequence_of([1], 6), sequence_of([2] * 26, 1)]
    )
    sizes = [[len(chunk.positions) for chunk in step.chunks] for step in steps]
    assert sizes == [[1, 7], [1, 7], [1, 7], [1, 5], [1], [1]]
    assert [step.decode for step in steps] == [False] * 4 + [True] * 2


def test_streams_that_fill_the_budget_take_turns_with_a_prompt():
    sequences = [sequence_of([1], 9), sequence_of([2], 9), sequence_of([3] * 6, 1)]
    steps = run(Scheduler(Limits(4, 2), PageAllocator(64, PAGE)), sequences)
    assert [step.streams for step in steps[:8]] == [0, 2, 0, 2, 0, 2, 0, 2]
    assert [step.chunks[0].positions for step in steps[2:8:2]] == [range(2), range(2, 4), range(4, 6)]


def test_a_batch_is_split_among_stages_only_where_each_part_is_large_enough():
    def decode_sizes(count):
        limits = Limits(64, 512, in_flight=2, least_micro_batch=4)
        steps = run(Scheduler(limits, PageAllocator(256, PAGE)), [sequence_of([i], 12) for i in range(count)])
        return {len(step.chunks) for step in steps[6:11]}

    assert (decode_sizes(7), decode_sizes(8), decode_sizes(64)) == ({7}, {4}, {32})


def test_a_lone_prompt_is_split_so_that_every_stage_has_a_part():
    def prefill_sizes(*lengths):
        scheduler = Scheduler(Limits(8, 512, in_flight=2, least_micro_batch=4), PageAllocator(1024, PAGE))
        steps = run(scheduler, [sequence_of([i] * length, 1) for i, length in enumerate(lengths)])
        return [sum(len(chunk.positions) for chunk in step.chunks) for step in steps]

    assert (prefill_sizes(512), prefill_sizes(9), prefill_sizes(512, 512, 512)) == (
        [256, 256],
        [9],
        [512] * 3,
    )


def test_the_least_recently_used_prefix_is_evicted_first_and_from_its_end():
    scheduler, slots = Scheduler(Limits(1, 64), PageAllocator(6, PAGE)), {}

    def cached(token):
        run(scheduler, [sequence := sequence_of([token] * 9, 1)], slots=slots)
        return sequence.cached_tokens

    assert [cached(token) for token in (1, 2, 1, 3, 1, 2)] == [0, 0, 8, 0, 8, 4]


def test_a_prefix_is_reused_as_far_as_the_chunked_layers_still_have_its_last_chunk():
    paging = Paging.of(PAGE, [8, None])
    scheduler, slots = Scheduler(Limits(1, 64), PageAllocator(paging.pages_for(32), PAGE), paging), {}

    def cached(length):
        run(scheduler, [sequence := sequence_of([1] * length + [2], 1)], slots=slots)
        return sequence.cached_tokens

    # The pool is so small that the first chunks' pages are taken again, while the global layer keeps its own.
    assert [cached(length) for length in (28, 28, 12)] == [0, 28, 8]
