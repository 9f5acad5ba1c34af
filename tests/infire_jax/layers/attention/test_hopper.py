"""What the shared suite cannot see of the Hopper kernels: how work is cut, and what a card would be given."""

import itertools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from infire_jax.layers.attention.hopper import HopperAttention, decode, jobs, prefill
from infire_jax.layers.attention.paged import NULL_PAGE, Batch, PagedAttention
from unweight.hopper import offline

BF16, F16 = np.dtype(jnp.bfloat16), np.dtype(np.float16)
PAGE = HopperAttention().page_size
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


def make_arrays(batch, kv_heads, group, dim):
    """Queries, and a pool that is full up to each sequence's end and NaN beyond."""
    random = np.random.default_rng(1)
    q = random.standard_normal((len(batch.positions), kv_heads * group, dim)).astype(BF16).astype(np.float32)
    pool = random.standard_normal((batch.page_tables.max() + 1, kv_heads, 2, PAGE, dim)).astype(BF16)
    pool[NULL_PAGE] = np.nan
    for seq in np.flatnonzero(np.diff(batch.starts)):
        page, offset = divmod(batch.positions[batch.starts[seq + 1] - 1], PAGE)
        pool[batch.page_tables[seq, page], :, :, offset + 1 :] = np.nan
    return q, pool


def assert_matches_the_reference(got, q, pool, batch, firsts):
    reference = jax.jit(PagedAttention(PAGE).attend, static_argnums=2)
    expected = reference(q, pool.view(np.uint16), BF16, batch, firsts, 0.125)
    # Rounding moves a weight by at most 2 ** -8 of itself, so a result by that share of the mean magnitude.
    magnitudes = pool.copy()
    magnitudes[:, :, 1] = np.abs(pool[:, :, 1])
    bound = 2**-8 * reference(q, magnitudes.view(np.uint16), BF16, batch, firsts, 0.125)
    assert (np.abs(np.asarray(got) - expected) <= bound).all()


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
            *(2, 3, 64, 132),
            id="prefill-with-splits-that-some-rows-do-not-see",
        ),
    ],
)
def test_any_cut_of_the_work_gives_the_reference(step, kv_heads, group, dim, multiprocessors):
    batch, firsts = step
    q, pool = make_arrays(batch, kv_heads, group, dim)
    kernel = HopperAttention(interpret=True, multiprocessors=multiprocessors)
    assert_matches_the_reference(kernel.attend(q, pool, BF16, batch, firsts, 0.125), q, pool, batch, firsts)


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
    plan, _, _ = jax.jit(lambda *step: jobs.plan_prefill(*step, 4, 16, prefill.TILE_ROWS, prefill.STEP_KEYS))(
        batch, firsts
    )
    steps = np.asarray(plan.spans.steps)
    assert steps.sum() == -(-100_000 // prefill.STEP_KEYS)
    assert steps.max() == -(-steps.sum() // 16)


@pytest.mark.parametrize(
    ("head_dim", "group", "dtype", "named"),
    [(80, 4, BF16, "80"), (128, 65, F16, "65"), (64, 1, np.dtype(np.float32), "float32")],
)
def test_an_unsupported_shape_is_named(head_dim, group, dtype, named):
    assert named in HopperAttention().unsupported(head_dim, group, dtype)


def test_the_shapes_of_common_models_are_supported():
    for shape in itertools.product([64, 128], range(1, 17), [BF16, F16]):
        assert HopperAttention().unsupported(*shape) is None


def test_another_page_size_is_refused():
    with pytest.raises(ValueError, match="pages of 64 tokens, not 16"):
        HopperAttention(page_size=16)


def abstract_step(attention, decoding, kv_heads=8, group=4, dim=128, dtype=BF16):
    """The arguments of one layer, by default of Llama-3.1-8B with 131,072 positions."""
    tokens, seqs = (32, 32) if decoding else (2048, 16)

    def integers(*shape):
        return jax.ShapeDtypeStruct(shape, np.int32)

    q = jax.ShapeDtypeStruct((tokens, kv_heads * group, dim), np.float32)
    kv = jax.ShapeDtypeStruct((tokens, kv_heads, dim), dtype)
    pool = attention.pool(2**19 // attention.page_size, kv_heads, dim, dtype)
    tables = integers(seqs, 2**17 // attention.page_size)
    batch = Batch(integers(tokens), integers(tokens), integers(seqs + 1), tables, decoding)
    return q, kv, kv, pool, batch, integers(tokens)


def machine_code(decoding, *shape):
    attention = HopperAttention()
    kernels = offline.machine_code(
        lambda *step: attention(*step, 0.1), *abstract_step(attention, decoding, *shape)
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


SHAPES = pytest.mark.parametrize("shape", [(8, 4, 128, BF16), (3, 9, 64, F16)], ids=str)


@pytest.mark.h100
@SHAPES
def test_decode_compiles_and_two_blocks_fit_a_multiprocessor(shape):
    kernels = machine_code(True, *shape)
    assert set(kernels) == {"attention_decode", "attention_merge"}
    kernel, blocks = kernels["attention_decode"], decode.BLOCKS_PER_MULTIPROCESSOR
    assert blocks * (kernel.shared_bytes + RESERVED_SHARED_BYTES) <= MULTIPROCESSOR_SHARED_BYTES
    assert_orders_its_asynchronous_work(kernel.sass)


@pytest.mark.h100
@SHAPES
def test_prefill_compiles_and_has_the_registers_that_it_redistributes(shape):
    (kernel,) = machine_code(False, *shape).values()
    asked = prefill.PRODUCER_REGISTERS + prefill.CONSUMERS * prefill.CONSUMER_REGISTERS
    assert asked <= (prefill.CONSUMERS + 1) * kernel.registers <= MULTIPROCESSOR_REGISTERS // 128
    assert kernel.shared_bytes + RESERVED_SHARED_BYTES <= MULTIPROCESSOR_SHARED_BYTES
    assert "USETMAXREG" in kernel.sass
    assert_orders_its_asynchronous_work(kernel.sass)


@pytest.mark.h100
@pytest.mark.parametrize("decoding", [True, False], ids=["decode", "prefill"])
@pytest.mark.parametrize("attention", [HopperAttention(), PagedAttention()], ids=lambda kernel: kernel.name)
def test_a_sharded_step_never_copies_the_pool(attention, decoding):
    mesh = jax.sharding.Mesh(offline.devices(2), ("tensor",))
    specs = (*[jax.P(None, "tensor")] * 4, jax.P(), jax.P())

    def place(spec, tree):
        sharding = jax.NamedSharding(mesh, spec)
        return jax.tree.map(
            lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=sharding), tree
        )

    def two_layers(q, k, v, pool, batch, firsts):
        q, pool = attention(q, k, v, pool, batch, firsts, 0.1)
        return attention(q, v, k, pool, batch, firsts, 0.1)

    step = jax.shard_map(two_layers, mesh=mesh, in_specs=specs, out_specs=specs[:2], check_vma=False)
    arguments = list(map(place, specs, abstract_step(attention, decoding)))
    memory = offline.compile(jax.jit(step, donate_argnums=3), *arguments).memory_analysis()
    pool_bytes = arguments[3].size * arguments[3].dtype.itemsize // 2
    assert memory.alias_size_in_bytes == pool_bytes
    assert memory.temp_size_in_bytes < pool_bytes / 2
