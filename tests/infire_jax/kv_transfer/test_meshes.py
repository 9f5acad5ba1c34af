"""Prefill and decode on meshes of their own, in one process."""

import dataclasses
import queue
import random
import time

import jax
import pytest

from infire_jax import LLM, MeshSpec, SamplingParams, ShardingSpec, Unavailable
from infire_jax.contracts.engine import Request, Sampling
from infire_jax.contracts.kv_transfer import KVBlock, Prefilled, PrefillJob
from infire_jax.kv_transfer.sender import BLOCKS_AHEAD
from tests.checkpoints import write_checkpoint
from tests.entry_points import is_idle
from tests.reference import SMOL, assert_within_bound, prose, random_prompts
from tests.workers import eventually

PROMPTS = random_prompts(1, 2, 16, 17, 128, 129, 130, 300)
SIZES = {"max_num_seqs": 4, "max_num_batched_tokens": 64, "max_model_len": 4096}
SETTINGS = [
    {"temperature": 0},
    {"seed": 3, "top_p": 0.9, "n": 3, "repetition_penalty": 1.3, "logprobs": 2, "prompt_logprobs": 2},
    {"seed": 0, "max_tokens": 0, "prompt_logprobs": 0},
]


def split(prefill=None, decode=None):
    return ShardingSpec(prefill=MeshSpec(**prefill or {}), decode=MeshSpec(**decode or {}))


def answers(llm, **settings):
    results = llm.generate(PROMPTS, SamplingParams(**{"max_tokens": 40, "ignore_eos": True} | settings))
    return [(result.outputs, result.prompt_logprobs, result.prompt_top_logprobs) for result in results]


def falls_idle(engine):
    eventually(lambda: is_idle(engine.stats()))
    return True


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("split")
    return write_checkpoint(folder, max_position_embeddings=4096)


@pytest.fixture(scope="module")
def colocated(model):
    with LLM(model, kv_cache_tokens=8192, **SIZES) as llm:
        yield llm


@pytest.fixture(scope="module")
def llm(model):
    with LLM(model, sharding=split({"devices": [1]}, {"devices": [0]}), kv_cache_tokens=8192, **SIZES) as llm:
        yield llm


@pytest.mark.parametrize("settings", SETTINGS, ids=["greedy", "seeded", "scoring"])
def test_equal_layouts_give_the_bits_of_one_mesh(llm, colocated, settings):
    assert answers(llm, **settings) == answers(colocated, **settings)


def test_each_program_runs_where_its_arrays_live(llm):
    answers(llm, temperature=0)
    for role, device in (("prefill", 1), ("decode", 0)):
        (stage,) = llm._engine.runners[role].stages.values()
        assert {held for array in [*stage.weights, *stage.pools] for held in array.devices()} == {
            jax.devices()[device]
        }
    assert {(span.mesh, span.program) for span in llm.timeline()} == {
        ("prefill", "prefill"),
        ("decode", "decode"),
    }
    assert [(stage.mesh, stage.devices) for stage in llm.stages()] == [
        ("prefill", ("cpu:1",)),
        ("decode", ("cpu:0",)),
    ]


def test_a_preempted_sequence_is_fetched_again(model, colocated):
    with LLM(model, sharding=split(), **SIZES | {"max_model_len": 448}, kv_cache_tokens=448) as llm:
        expected = answers(colocated, seed=1, max_tokens=100)

        def preempts():
            assert answers(llm, seed=1, max_tokens=100) == expected
            return llm._engine.stats().preemptions

        assert eventually(preempts)  # how far the sequences overlap depends on the two meshes' threads
        assert falls_idle(llm._engine)


def test_a_prefix_is_computed_once_for_samples_and_later_requests(llm):
    prompt, seen = [7] * 500, len(llm.timeline())
    params = SamplingParams(max_tokens=2, seed=0, n=3)
    first, again = llm.generate([prompt], params)[0], llm.generate([prompt], params)[0]
    assert (first.outputs, first.usage.cached_tokens, again.usage.cached_tokens) == (again.outputs, 0, 496)
    assert sum(span.tokens for span in llm.timeline()[seen:] if span.mesh == "prefill") <= 499 + 5 * 3


def test_cancelled_requests_leave_no_page_on_either_mesh(llm):
    chance = random.Random(0)
    for _ in range(200):
        prompt = tuple(chance.choices(range(256), k=chance.randint(1, 600)))
        handle = llm._engine.submit(Request("", prompt, Sampling(3000, 0, n=2)), lambda event: None)
        time.sleep(chance.choice([0, 0.001, 0.005, 0.03]))
        handle.cancel()
    assert falls_idle(llm._engine)


def test_prefill_runs_only_a_few_blocks_ahead_of_its_reader(llm):
    transfer = llm._engine.prefill(PrefillJob("", tuple(random_prompts(3000)[0]), 0))
    llm.generate([[9] * 20], SamplingParams(max_tokens=1))  # behind it in the queue, and not held up
    assert transfer.items.qsize() == BLOCKS_AHEAD
    *blocks, end = transfer
    assert [block.start for block in blocks] == list(range(0, 2999, 128)) and isinstance(end, Prefilled)
    assert blocks[-1].layers[0][3, :, :, :7].any() and not blocks[-1].layers[0][3, :, :, 7:].any()
    assert falls_idle(llm._engine)


@pytest.mark.parametrize("lost", [0, 1, 2, 3], ids=["first block", "second block", "last block", "the end"])
def test_decode_never_starts_on_incomplete_kv(llm, lost):
    class Lossy:
        def load(self, job):
            self.transfer = llm._engine.prefill(job)
            self.cancel = self.transfer.cancel
            return self

        def __iter__(self):
            return (item for index, item in enumerate(self.transfer) if index != lost)

    events = queue.SimpleQueue()
    llm._engine._loops["decode"].submit(Request("", (lost + 20,) * 300, Sampling(4, 0)), events.put, Lossy())
    assert isinstance(events.get(timeout=60), Unavailable)
    assert falls_idle(llm._engine) and events.empty()


def test_decode_never_starts_on_kv_that_lacks_a_layer(llm):
    class Forgetful(list):
        cancel = list.clear

        def load(self, job):
            self.append(KVBlock(0, len(job.token_ids) - 1, [None] * len(llm._engine.kv_layout.layers)))
            self.append(Prefilled(0))
            return self

    events = queue.SimpleQueue()
    llm._engine._loops["decode"].submit(Request("", (30,) * 50, Sampling(4, 0)), events.put, Forgetful())
    assert "left out a layer" in str(events.get(timeout=60))
    assert falls_idle(llm._engine)


def test_a_sample_resumes_with_the_tokens_that_it_would_have_had(llm):
    def tokens(request):
        events, found = queue.SimpleQueue(), []
        llm._engine.submit(request, events.put)
        while not (found and found[-1].finish_reason):
            found += [event for event in [events.get(timeout=60)] if event.index == request.sampling.n - 1]
        return tuple(event.token_id for event in found)

    sampling = Sampling(30, 5, frequency_penalty=1.0)
    whole = tokens(Request("", (1, 2, 3), dataclasses.replace(sampling, n=2)))
    assert tokens(Request("", (1, 2, 3), sampling, first_index=1, resumed=whole[:19])) == whole[19:]


LAYOUTS = pytest.mark.parametrize(
    ("prefill", "decode"),
    [({}, {"tensor": 3}), ({"pipeline": 2}, {"tensor": 2}), ({"tensor": 4}, {"pipeline": 2})],
    ids=str,
)


@pytest.mark.transformers
@LAYOUTS
def test_kv_is_resharded_between_different_layouts(tmp_path, prefill, decode):
    model = write_checkpoint(
        tmp_path, hidden_size=144, num_attention_heads=9, num_key_value_heads=3, head_dim=16
    )
    with LLM(model, sharding=split(prefill, decode), max_num_seqs=1, max_num_batched_tokens=16) as llm:
        assert_within_bound(llm, model, random_prompts(150, 40), 48)


@pytest.mark.slow
@pytest.mark.transformers
@pytest.mark.parametrize(
    ("prefill", "decode"), [({}, {"tensor": 3}), ({"pipeline": 2}, {"tensor": 2})], ids=str
)
def test_a_real_model_meets_the_bound_between_different_layouts(prefill, decode):
    with LLM(SMOL, sharding=split(prefill, decode), max_num_seqs=1, max_num_batched_tokens=16) as llm:
        assert_within_bound(llm, SMOL, [prose("execmodel", 140)], 64)
