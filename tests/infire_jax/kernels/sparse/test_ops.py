"""The reference and the CPU kernels of sparse attention against NumPy, and their choice at start-up."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from infire_jax.engine.config import EngineConfig
from infire_jax.kernels.attention.cpu import CpuAttention
from infire_jax.kernels.attention.paged import Batch, KVShape, PagedAttention
from infire_jax.kernels.checks import KernelFault
from infire_jax.kernels.sparse import cpu, reference
from infire_jax.kernels.sparse.checks import Contexts
from infire_jax.kernels.sparse.ops import SelectOp, SparseAttentionOp
from infire_jax.kernels.startup import settle_attention
from tests.wrong_kernels import on_this_cpu
from unweight.cpu import paths

BF16, F16, F32 = np.dtype(jnp.bfloat16), np.dtype(np.float16), np.dtype(np.float32)
SELECT, ATTEND = SelectOp(3, 8, 20, BF16), SparseAttentionOp(3, 24, 16, 20, BF16)


def devices():
    return jax.devices()[:1]


def test_the_reference_gives_numpys_answers_over_several_turns_and_batches(monkeypatch):
    monkeypatch.setattr(reference, "KEYS_PER_TURN", 48)
    monkeypatch.setattr(reference, "QUERIES_AT_ONCE", 6)
    for op in (SELECT, ATTEND):
        op.check(op.reference(attention := PagedAttention(rank=16)), attention, devices())


@pytest.mark.parametrize("path", paths())
@pytest.mark.parametrize(("heads", "top_k", "dtype"), [(3, 20, BF16), (35, 1, F16), (17, 800, F32)])
def test_the_cpu_kernels_give_numpys_answers(path, heads, top_k, dtype):
    backend, attention = on_this_cpu(path=path, threads=2), CpuAttention(rank=21)
    for op in (SelectOp(heads, 8, top_k, dtype), SparseAttentionOp(heads, 27, 21, top_k, dtype)):
        op.check(op.on_cpu(backend, attention), attention, devices())


def test_a_tokens_bits_on_the_cpu_depend_on_no_batch_threads_or_table_width():
    attention, random = CpuAttention(rank=16), np.random.default_rng(0)
    contexts = Contexts(800, attention, devices())
    pool = contexts.pool([random.standard_normal((length, 24)).astype(BF16) for length in contexts.lengths])
    tables = contexts.step(False)[0].page_tables
    q, weights = random.standard_normal((71, 3, 24), np.float32), random.standard_normal((71, 3), np.float32)

    def run(tokens, positions, starts, tables, threads):
        positions, starts = np.array(positions, np.int32), np.array(starts, np.int32)
        batch, backend = Batch(positions, positions, starts, tables, False), on_this_cpu(threads=threads)
        chosen = SELECT.on_cpu(backend, attention)(q[tokens], weights[tokens], pool, batch)
        return chosen, ATTEND.on_cpu(backend, attention)(q[tokens], chosen, pool, batch, 0.3)

    together = run(slice(None), [*range(830, 900), 802], [0, 70, 71], tables[:2], 3)
    for token, sequence, position in [(0, 0, 830), (69, 0, 899), (70, 1, 802)]:
        alone = run([token], [position], [0, 1], np.pad(tables[[sequence]], ((0, 0), (0, 9))), 1)
        for found, expected in zip(alone, together, strict=True):
            assert np.array_equal(found[0], expected[token])


def test_the_check_finds_a_tie_that_goes_to_the_later_key():
    @dataclasses.dataclass(frozen=True)
    class PrefersLaterKeys(reference.Selector):
        def __call__(self, q, weights, pool, batch):
            rows = pool[batch.page_tables[reference.sequences_of(batch)]].reshape(len(q), -1, q.shape[2])
            products = jnp.einsum("thd,tkd->thk", q, rows.view(self.dtype).astype(np.float32))
            places, lasts = jnp.arange(rows.shape[1]), batch.positions[:, None]
            scores = (weights[..., None] * jnp.maximum(products, 0)).sum(1) + places / 1024
            return jnp.minimum(jax.lax.top_k(jnp.where(places <= lasts, scores, -jnp.inf), 20)[1], lasts)

    with pytest.raises(KernelFault, match="indexer of 3 heads of 8 is wrong in prefill"):
        SELECT.check(PrefersLaterKeys(20, BF16), PagedAttention(rank=16), devices())


def test_a_wrong_kernel_gives_way_to_its_reference_alone(monkeypatch, caplog):
    @dataclasses.dataclass(frozen=True)
    class LosesAToken(cpu.CpuSparseAttention):
        def __call__(self, q, chosen, pool, batch, scale):
            return super().__call__(q, chosen[:, :-1], pool, batch, scale)

    monkeypatch.setattr(cpu, "CpuSparseAttention", LosesAToken)
    shapes = [KVShape(1, 3, 24, BF16, rank=16)]
    attention = settle_attention(EngineConfig(), on_this_cpu(), devices(), shapes, [SELECT, ATTEND])
    assert type(attention.kernel_for(SELECT)) is cpu.CpuSelector
    assert type(attention.kernel_for(ATTEND)) is reference.SparseAttention
    assert "sparse attention is on the slow path" in caplog.text
