"""What the shared suite cannot see of the Hopper kernels: how work is cut, and what a card would be given."""

import dataclasses
import itertools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from acceptance.scale import FULL
from infire_jax.kernels.attention.hopper import HopperAttention, decode, jobs, latent, prefill
from infire_jax.kernels.attention.paged import NULL_PAGE, Batch, KVShape, PagedAttention
from infire_jax.kernels.registry import choose_attention
from unweight.hopper import Hopper, offline

BF16, F16 = np.dtype(jnp.bfloat16), np.dtype(np.float16)
PAGE, STEP_KEYS = HopperAttention().page_size, prefill.TILINGS[128].step_keys
MULTIPROCESSOR_SHARED_BYTES, RESERVED_SHARED_BYTES, MULTIPROCESSOR_REGISTERS = 233_472, 1_024, 65_536


def make_batch(chunks, tokens, seqs, *, decoding=False, window=None, width=None):
    """A step that adds `count` tokens to `cached` ones for each pair of `chunks`, and its `firsts`."""
    needs = [-(-(cached + count) // PAGE) for cached, count in chunks]
    free = iter(np.random.default_rng(0).permutation(sum(needs)) + 1)
    tables = np.full((seqs, width or max(needs)), NULL_PAGE, np.int32)
    positions, slots = np.zeros((2, tokens), np.int32)
    starts = np.zeros(seqs + 1, np.int32)
    for seq, (cached, count) in enumerate(chunks):
        tables[seq, : needs[seq]] = list(itertools.islice(free, needs[seq]))
        starts[seq + 1 :] = starts[seq] + count
        new = np.arange(cached, cached + count)
        positions[starts[seq] : starts[-1]] = new
        slots[starts[seq] : starts[-1]] = tables[seq, new // PAGE] * PAGE + new % PAGE
    firsts = np.maximum(positions + 1 - window, 0) if window else np.zeros_like(positions)
    return Batch(positions, slots, starts, tables, decoding), firsts


def make_arrays(batch, kv_heads, group, dim, parts):
    """Queries, and a pool that is full up to each sequence's end and NaN beyond."""
    random = np.random.default_rng(1)
    q = random.standard_normal((len(batch.positions), kv_heads * group, dim)).astype(BF16).astype(np.float32)
    pool = random.standard_normal((batch.page_tables.max() + 1, kv_heads, parts, PAGE, dim)).astype(BF16)
    pool[NULL_PAGE] = np.nan
    for seq in np.flatnonzero(np.diff(batch.starts)):
        page, offset = divmod(batch.positions[batch.starts[seq + 1] - 1], PAGE)
        pool[batch.page_tables[seq, page], :, :, offset + 1 :] = np.nan
    return q, pool


def assert_matches_the_reference(got, q, pool, batch, firsts, rank, sinks):
    """The reference is per head even for a latent cache, which it is given as keys and again as values."""
    reference, pool = jax.jit(PagedAttention(PAGE).attend, static_argnums=2), pool[:, :, [0, -1]]
    expected = reference(q, pool.view(np.uint16), BF16, batch, firsts, 0.125, sinks)
    # Rounding moves a weight by at most 2 ** -8 of itself, so a result by that share of the mean magnitude.
    magnitudes = pool.copy()
    magnitudes[:, :, 1] = np.abs(pool[:, :, 1])
    bound = 2**-8 * reference(q, magnitudes.view(np.uint16), BF16, batch, firsts, 0.125, sinks)
    assert (np.abs(np.asarray(got) - expected[..., :rank]) <= bound[..., :rank]).all()


@pytest.mark.pallas
@pytest.mark.parametrize(
    ("step", "kv_heads", "group", "dim", "multiprocessors"),
    [
        pytest.param(
            make_batch([(1290, 1), (3, 1)], 2, 2, decoding=True), 1, 4, 64, 132, id="decode-in-eleven-parts"
        ),
        pytest.param(
            make_batch([(70, 1), (0, 1), (900, 1), (63, 1), (64, 1)], 6, 6, decoding=True, window=700),
            *(2, 9, 128, 2),
            id="decode-round-the-ring-and-across-sequences",
        ),
        pytest.param(make_batch([(930, 7), (500, 12)], 24, 2), 2, 16, 128, 2, id="prefill-round-the-ring"),
        pytest.param(
            make_batch([(1020, 9), (0, 3), (250, 12)], 32, 4, window=900),
            *(2, 3, 64, 24),
            id="prefill-with-splits-that-some-rows-do-not-see",
        ),
        pytest.param(
            make_batch([(3, 1), (500, 1)], 2, 2, decoding=True, window=400), 1, 2, 576, 3, id="latent-decode"
        ),
        pytest.param(make_batch([(380, 9)], 9, 1), 1, 8, 192, 4, id="latent-prefill-in-two-tiles-and-splits"),
        pytest.param(
            make_batch([(200, 1), (3, 1), (130, 1)], 4, 4, decoding=True),
            1,
            6,
            256,
            2,
            id="decode-of-256-across-sequences",
        ),
        pytest.param(
            make_batch([(340, 23)], 24, 1), 1, 6, 256, 4, id="prefill-of-256-round-the-ring-in-splits"
        ),
        pytest.param(
            make_batch([(3, 1), (400, 1)], 2, 2, decoding=True, window=330),
            2,
            2,
            512,
            6,
            id="decode-of-512-in-splits",
        ),
        pytest.param(make_batch([(315, 9)], 9, 1), 2, 8, 512, 8, id="prefill-of-512-in-two-tiles-and-splits"),
    ],
)
def test_any_cut_of_the_work_gives_the_reference(step, kv_heads, group, dim, multiprocessors):
    """Where heads can have sinks they do, since each must count once however its keys are split."""
    batch, firsts = step
    rank = dim - latent.ROTATED if dim - latent.ROTATED in latent.RANKS else None
    sinks = None if rank else np.linspace(9, -2, kv_heads * group).astype(BF16)
    kernel = HopperAttention(interpret=True, multiprocessors=multiprocessors, rank=rank)
    q, pool = make_arrays(batch, kv_heads, group, dim, kernel.parts)
    got = kernel.attend(q, pool, BF16, batch, firsts, 0.125, sinks)
    assert_matches_the_reference(got, q, pool, batch, firsts, rank, sinks)


def test_decode_shares_only_the_live_pages_and_shares_them_evenly():
    batch, firsts = make_batch(
        [(99_999, 1), (10, 1)], 8, 8, decoding=True, window=33 * 8 * PAGE - 100, width=4096
    )
    plan, _, slot_counts = jax.jit(decode.make_plan, static_argnums=2)(batch, firsts, 33)
    live = 99_999 // PAGE - firsts[0] // PAGE + 1 + 1
    assert np.diff(plan.block_places).tolist() == [8] * 32 + [live - 8 * 32]
    assert slot_counts.tolist() == [33, 1, 0, 0, 0, 0, 0, 0]


def test_a_short_chunk_after_a_long_context_fills_the_card():
    batch, firsts = make_batch([(99_990, 10)], 16, 4, width=4096)
    plan, _, _ = jax.jit(lambda *step: jobs.plan_prefill(*step, 4, 16, prefill.TILE_ROWS, STEP_KEYS))(
        batch, firsts
    )
    steps = np.asarray(plan.spans.steps)
    assert steps.sum() == -(-100_000 // STEP_KEYS)
    assert steps.max() == -(-steps.sum() // 16)


def test_prefill_spends_no_step_on_finished_chunks():
    batch, _ = make_batch([(31 * 8192 + 200, 10)], 16, 4, width=4096)
    plan_for = jax.jit(lambda *step: jobs.plan_prefill(*step, 5, 33, prefill.TILE_ROWS, STEP_KEYS))
    assert plan_for(batch, batch.positions // 8192 * 8192)[0].spans.steps.sum() == 2


@pytest.mark.parametrize("heads", [32, 128])
def test_latent_decode_gives_each_page_to_one_job_of_each_tile_and_fills_the_card(heads):
    plan_for, tiles = jax.jit(jobs.plan_decode, static_argnums=(2, 3)), -(-heads // 64)
    for lengths in [
        [260_000],
        [260_000] + [9] * 63,
        [4096] * 32,
        np.random.default_rng(0).integers(0, 9000, 64),
    ]:
        batch, firsts = make_batch([(n, 1) for n in lengths], 64, 64, decoding=True, width=4096)
        plan, first_splits, counts = jax.tree.map(np.asarray, plan_for(batch, firsts, heads, 132))
        starts, steps = plan.spans.start // PAGE, plan.spans.steps
        for (seq, length), tile in itertools.product(enumerate(lengths), range(tiles)):
            own = (first_splits[seq] + np.arange(counts[seq])) * tiles + tile
            pages = np.concatenate([starts[job] + np.arange(steps[job]) for job in own])
            assert pages.tolist() == list(range(length // PAGE + 1))
            assert (plan.first_rows[own] == seq * heads + tile * 64).all() and (plan.seqs[own] == seq).all()
        assert steps.sum() == tiles * sum(length // PAGE + 1 for length in lengths)
        assert steps.max() < 2 * -(-steps.sum() // 132)


@pytest.mark.parametrize(
    ("shape", "named"),
    [
        ((80, 4, BF16), "80"),
        ((128, 65, F16), "65"),
        ((64, 1, np.dtype(np.float32)), "float32"),
        ((544, 8, BF16, 512), "not 512 and 32"),
        ((128, 8, BF16, 64), "not 64 and 64"),
        ((576, 8, BF16, 512, True), "no sinks"),
    ],
)
def test_an_unsupported_shape_is_named(shape, named):
    assert named in HopperAttention().unsupported(*shape)


def test_the_shapes_of_common_models_are_supported():
    for shape in itertools.product([64, 128, 256, 512], range(1, 17), [BF16, F16]):
        assert HopperAttention().unsupported(*shape) is None


@pytest.mark.parametrize("name", ["Qwen3.5-27B", "Gemma 4 26B-A4B", "gpt-oss-120b"])
@pytest.mark.parametrize("tensor", [1, 2, 4, 8])
def test_published_heads_have_kernels_at_every_tensor_size(name, tensor):
    for whole in FULL.families[name].heads:
        kv_heads = max(whole.kv_heads // tensor, 1)
        shape = dataclasses.replace(
            whole, kv_heads=kv_heads, group=whole.kv_heads * whole.group // tensor // kv_heads
        )
        kernel = choose_attention(Hopper(), [shape])
        # A block of the fused kernel takes heads of 64 in pairs.
        assert kernel.name == "hopper" and kernel.fuses(shape) == (kv_heads * shape.head_dim > 64)


def test_another_page_size_is_refused():
    with pytest.raises(ValueError, match="pages of 64 tokens, not 16"):
        HopperAttention(page_size=16)


def abstract_step(attention, decoding, kv_heads, group, dim, dtype):
    """One layer's arguments, with Llama 4's positions and a pool that no int32 can index on two cards."""
    tokens, seqs = (64, 64) if decoding else (2048, 16)

    def integers(*shape):
        return jax.ShapeDtypeStruct(shape, np.int32)

    q = jax.ShapeDtypeStruct((tokens, kv_heads * group, dim), np.float32)
    kv = jax.ShapeDtypeStruct((tokens, kv_heads, dim), dtype)
    pool = attention.pool(9 * 2**29 // attention.pool(1, kv_heads, dim, dtype).size, kv_heads, dim, dtype)
    tables = integers(seqs, 10 * 2**20 // attention.page_size)
    batch = Batch(integers(tokens), integers(tokens), integers(seqs + 1), tables, decoding)
    return q, kv, kv, pool, batch, integers(tokens)


def machine_code(decoding, *shape, rank=None, sinks=False):
    attention = HopperAttention(rank=rank)
    kernels = offline.machine_code(
        lambda sinks, *step: attention(*step, 0.1, sinks),
        jax.ShapeDtypeStruct((shape[0] * shape[1],), BF16) if sinks else None,
        *abstract_step(attention, decoding, *shape),
    )
    for kernel in kernels:
        assert (kernel.spill_bytes, kernel.warnings) == (0, ())
    return {kernel.name: kernel for kernel in kernels}


def assert_orders_its_asynchronous_work(sass):
    """The interpreter runs wgmma at once and does not track its reads, so it would miss these faults."""
    multiplying = unfenced = False
    for opcode in re.findall(r"\*/\s+(?:@!?U?P\w+\s+)?([A-Z][\w.]+)", sass):
        if opcode.startswith(("UTMALDG", "SYNCS.ARRIVE")):
            assert not multiplying, "a stage is released while a wgmma may be reading it"
        if opcode.startswith(("HGMMA", "UTMASTG", "SYNCS.ARRIVE")):
            assert not unfenced, "the async proxy may not see a store to shared memory"
        multiplying = opcode.startswith("HGMMA") or (
            multiplying and not opcode.startswith("WARPGROUP.DEPBAR")
        )
        unfenced = opcode.startswith("STS") or (unfenced and not opcode.startswith("FENCE.VIEW.ASYNC"))
    assert "HGMMA" in sass and "UTMALDG" in sass


# At another tensor size a kernel differs only in the constants of its addresses.
SHAPES = {
    "heads of 128": KVShape(4, 5, 128, BF16),
    "heads of 64 with sinks": KVShape(3, 9, 64, F16, sinks=True),
    "Qwen3.5": pytest.param(KVShape(4, 6, 256, BF16), marks=pytest.mark.slow),
}
EACH_SHAPE = pytest.mark.parametrize("shape", SHAPES.values(), ids=SHAPES)


def code_of(decoding, shape):
    return machine_code(decoding, shape.kv_heads, shape.group, shape.head_dim, shape.dtype, sinks=shape.sinks)


@pytest.mark.h100
@EACH_SHAPE
def test_decode_compiles_and_its_blocks_fit_a_multiprocessor(shape):
    kernels = code_of(True, shape)
    assert set(kernels) == {"attention_decode", "attention_merge"}
    kernel, blocks = kernels["attention_decode"], decode.TILINGS[shape.head_dim].blocks
    assert blocks * (kernel.shared_bytes + RESERVED_SHARED_BYTES) <= MULTIPROCESSOR_SHARED_BYTES
    assert_orders_its_asynchronous_work(kernel.sass)


@pytest.mark.h100
@EACH_SHAPE
def test_prefill_compiles_and_has_the_registers_that_it_redistributes(shape):
    (kernel,) = code_of(False, shape).values()
    asked = prefill.PRODUCER_REGISTERS + prefill.CONSUMERS * prefill.CONSUMER_REGISTERS
    assert asked <= (prefill.CONSUMERS + 1) * kernel.registers <= MULTIPROCESSOR_REGISTERS // 128
    assert kernel.shared_bytes + RESERVED_SHARED_BYTES <= MULTIPROCESSOR_SHARED_BYTES
    assert "USETMAXREG" in kernel.sass
    assert_orders_its_asynchronous_work(kernel.sass)


@pytest.mark.h100
@pytest.mark.slow
@pytest.mark.parametrize(
    ("decoding", "kv_heads", "group"), [(True, 2, 8), (False, 1, 2)], ids=["decode", "prefill at tensor 8"]
)
def test_heads_of_512_compile_and_fit_a_multiprocessor(decoding, kv_heads, group):
    kernel = machine_code(decoding, kv_heads, group, 512, BF16)["attention_wide"]
    assert kernel.shared_bytes + RESERVED_SHARED_BYTES <= MULTIPROCESSOR_SHARED_BYTES
    assert_orders_its_asynchronous_work(kernel.sass)


@pytest.mark.h100
def test_latent_attention_compiles_and_fits_a_multiprocessor():
    kernels = machine_code(True, 1, 128, 576, BF16, rank=512)
    assert set(kernels) == {"attention_latent", "attention_merge"}
    assert kernels["attention_latent"].shared_bytes + RESERVED_SHARED_BYTES <= MULTIPROCESSOR_SHARED_BYTES
    assert_orders_its_asynchronous_work(kernels["attention_latent"].sass)


SCOUT, KIMI = (8, 5, 128, BF16), (2, 32, 576, BF16)  # each card holds its own copy of a latent cache


@pytest.mark.h100
@pytest.mark.parametrize(
    ("attention", "decoding", "shape", "most_mib"),
    [
        pytest.param(HopperAttention(), True, SCOUT, 8, id="hopper-decode"),
        pytest.param(HopperAttention(), False, SCOUT, 64, id="hopper-prefill"),
        pytest.param(HopperAttention(rank=512), False, KIMI, 256, id="hopper-latent-prefill"),
        pytest.param(PagedAttention(), True, SCOUT, 256, id="reference-decode"),
        pytest.param(PagedAttention(), False, SCOUT, 256, id="reference-prefill"),
    ],
)
def test_a_sharded_step_never_copies_the_pool(attention, decoding, shape, most_mib):
    mesh = jax.sharding.Mesh(offline.devices(2), ("tensor",))
    specs = (*[jax.P(None, "tensor")] * 4, jax.P(), jax.P())

    def place(spec, tree):
        sharding = jax.NamedSharding(mesh, spec)
        return jax.tree.map(
            lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=sharding), tree
        )

    def two_layers(q, k, v, pool, batch, firsts):
        out, pool = attention(q, k, v, pool, batch, firsts, 0.1)
        return attention(jnp.concatenate([out, q[..., out.shape[2] :]], 2), v, k, pool, batch, firsts, 0.1)

    step = jax.shard_map(two_layers, mesh=mesh, in_specs=specs, out_specs=specs[:2], check_vma=False)
    arguments = list(map(place, specs, abstract_step(attention, decoding, *shape)))
    memory = offline.compile(jax.jit(step, donate_argnums=3), *arguments).memory_analysis()
    pool_bytes = arguments[3].size * arguments[3].dtype.itemsize // 2
    assert memory.alias_size_in_bytes == pool_bytes
    assert memory.temp_size_in_bytes < most_mib * 2**20
