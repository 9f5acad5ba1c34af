"""What the devices make of the uploads, against the scheduler's own page tables."""

import functools
import hashlib
import struct
from random import Random

import jax
import numpy as np
import pytest

from infire_jax import SamplingParams
from infire_jax.contracts.cache_spec import FULL, CacheSpec
from infire_jax.contracts.engine import Request, Sampling
from infire_jax.runner import inputs
from infire_jax.runner.batches import batches_of, draws_of, updated
from infire_jax.runner.inputs import Buckets
from infire_jax.runner.sequence_table import SequenceTable
from infire_jax.scheduler.cache_groups import CacheGroups
from infire_jax.scheduler.pages import PageAllocator
from infire_jax.scheduler.scheduler import Limits, Scheduler
from infire_jax.scheduler.sequence import Sequence
from tests.counting import lines_run
from tests.reference import random_prompts

PAGE, LONGEST = 4, 120


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def unpack(buckets, size, decode, table, upload):
    step = buckets.parts(upload, size, decode)
    table = updated(table, step.places, step.values)
    return table, batches_of(buckets, table, step, decode), draws_of(buckets, table, step, decode)


def random_sequence(random):
    prompt = (0,) * random.choice([1, 5, 90]) + tuple(random.choices((0, 1), k=random.randint(0, 6)))
    settings = {"temperature": random.choice([0, 0.5, 2]), "top_k": random.randint(1, 9), "min_p": 0.25}
    return Sequence(
        Request("", prompt, Sampling(random.randint(1, 24), random.getrandbits(64), **settings)), 1, id
    )


def assert_placed(batch, step, groups, table):
    token = 0
    for row, chunk in enumerate(step.chunks):
        pages, stop = chunk.sequence.pages[table], -(-chunk.positions.stop // PAGE)
        skipped = groups.specs[table].first_seen(chunk.positions.start) // PAGE * groups.is_relative(table)
        assert np.trim_zeros(batch.page_tables[row], "b").tolist() == pages[skipped:stop]
        assert batch.starts[row] == token
        for position in chunk.positions:
            assert batch.positions[token] == position - skipped * PAGE
            assert batch.slots[token] == pages[position // PAGE] * PAGE + position % PAGE
            token += 1
    assert (batch.starts[len(step.chunks) :] == token).all()
    assert not any(each.any() for each in (batch.positions[token:], batch.slots[token:]))
    assert not batch.page_tables[len(step.chunks) :].any()


def expected_draws(sequence):
    sampling = sequence.sampling
    if not sampling.temperature:
        return [0, 0, 2**30, 0, 0]
    digest = hashlib.blake2b(
        struct.pack("<3Q", sampling.seed, 1, len(sequence.tokens)), digest_size=4
    ).digest()
    uniform = int.from_bytes(digest, "little") / 2**32
    return list(
        struct.unpack("5i", struct.pack("fiiff", sampling.temperature, sampling.top_k, 2**30, 0.25, uniform))
    )


@pytest.mark.parametrize(
    "specs", [(FULL,), (FULL, CacheSpec(window=6), CacheSpec(chunk=10)), (CacheSpec(chunk=8),)], ids=len
)
def test_every_step_finds_its_pages_and_settings_through_reuse_and_preemption(specs, monkeypatch):
    monkeypatch.setattr(inputs, "CACHED_PAGES", 0)  # so that a cached prefix overflows the upload
    groups = CacheGroups(PAGE, specs, step_tokens=16)
    scheduler = Scheduler(Limits(3, 16), PageAllocator(groups.pages_for(LONGEST) + 3, PAGE), groups)
    buckets, random, overflows = Buckets(3, 16, groups, LONGEST), Random(0), 0
    host, table = SequenceTable(buckets), np.zeros(buckets.table_shape, np.int32)
    scheduler.add(*(random_sequence(random) for _ in range(40)))
    while step := scheduler.plan([]):
        packed, table = host.pack(step, {}, None), np.array(table)
        if packed.overflow is not None:
            table.put(*packed.overflow)
            overflows += 1
        table, batches, draws = jax.device_get(
            unpack(buckets, packed.size, step.decode, table, packed.upload)
        )
        for index, batch in enumerate(batches):
            assert_placed(batch, step, groups, index)
        finals = [chunk.sequence for chunk in step.chunks if chunk.final]
        assert draws.T[: packed.rows].tolist() == [expected_draws(sequence) for sequence in finals]
        assert not draws.T[packed.rows :].any()
        for sequence in finals:
            if sequence.advance(random.randint(0, 1), None).finish_reason:
                scheduler.remove(sequence)
    assert not scheduler.waiting and scheduler.preemptions
    assert overflows or specs != (FULL,)


@pytest.mark.parametrize(
    "settings", [{"temperature": 0}, {"top_k": 5, "top_p": 0.9, "min_p": 0.01, "logprobs": 2}], ids=len
)
def test_a_step_takes_one_small_upload_however_long_its_sequences_are(served_llm, launches, settings):
    params = SamplingParams(max_tokens=40, ignore_eos=True, **settings)
    for rows in (1, 2, 4):  # the constants of each size go to the device once
        served_llm.generate(random_prompts(*[2] * rows), params)
    launches.clear()
    before = served_llm.timeline()[-1].step
    served_llm.generate([[len(settings)] * length for length in (400, 30, 20, 10)], params)
    steps = [span.program for span in served_llm.timeline() if span.step > before]
    uploads = [size for launch in launches for size in launch.uploads]
    assert len(uploads) == len(steps) and steps.count("decode") >= 35
    # Seven words for each of the four sequences. Their page tables have 512 entries each.
    assert max(size for size, step in zip(uploads, steps, strict=True) if step == "decode") <= 4 * 7 * 4


def test_planning_and_packing_a_stream_takes_few_lines_however_long_it_is():
    groups = CacheGroups(64)
    scheduler = Scheduler(Limits(64, 65536), PageAllocator(2048, 64), groups)
    host = SequenceTable(Buckets(64, 65536, groups, 2048))
    scheduler.add(*(Sequence(Request("", (row,) * (900 + row), Sampling(99, 0)), 0, id) for row in range(64)))
    counts = []
    for _ in range(8):
        with lines_run() as lines:
            host.pack(scheduler.plan([]), {}, None)
        counts.append(lines.count)
        for sequence in scheduler.running:
            sequence.advance(0, None)
    assert max(counts[2:]) < 64 * 40


def test_a_cached_prefix_too_long_for_the_upload_is_sent_ahead_of_it(served_llm, launches):
    prompt, params = random_prompts(5000)[0], SamplingParams(max_tokens=3, seed=0, logprobs=5)
    first, second = (served_llm.generate([prompt], params)[0] for _ in range(2))
    assert second.usage.cached_tokens > 16 * inputs.CACHED_PAGES and second.outputs == first.outputs
    update = served_llm._engine.runners["both"].stages[0].programs.ready["update", 1]
    assert sum(launch.program is update for launch in launches) == 1
