"""The suites of FP8, MXFP4, Gated DeltaNet and sparse attention, on a card in place of the interpreter."""

from types import SimpleNamespace

import pytest

from infire_jax.kernels.delta_net.hopper.kernel import HopperDeltaNet
from infire_jax.kernels.sparse.hopper import top_k
from tests.gpu.borrowing import borrow, steered
from tests.infire_jax.kernels.delta_net import test_kernels as delta_net
from tests.infire_jax.kernels.sparse import test_hopper as sparse
from tests.unweight.hopper import test_scaled_interpreted as scaled
from unweight.hopper import Hopper
from unweight.hopper.grouped import matmul_grouped

pytestmark = pytest.mark.gpu


@pytest.fixture(autouse=True)
def on_the_card(interpret, monkeypatch):
    monkeypatch.setattr(scaled, "HOPPER", Hopper(interpret=interpret))
    monkeypatch.setattr(scaled, "matmul_grouped", lambda *given: matmul_grouped(*given[:-1], interpret))
    for name in ("HopperSelector", "HopperSparseAttention"):
        monkeypatch.setattr(sparse, name, steered(getattr(sparse, name), interpret))
    own = {"select": lambda *given: top_k.select(*given[:-1], interpret)}
    monkeypatch.setattr(sparse, "top_k", SimpleNamespace(**vars(top_k) | own))


@pytest.fixture
def delta_net_kernel(interpret):
    return HopperDeltaNet(delta_net.PUBLISHED, interpret)


@pytest.mark.parametrize("phase", ["prefill", "decode", "decode with drafts"])
def test_a_step_of_delta_net_gives_the_recurrence(delta_net_kernel, phase):
    delta_net.test_a_step_gives_the_recurrence_and_writes_only_its_targets(delta_net_kernel, phase)


def test_the_prefill_of_delta_net_is_stable(delta_net_kernel):
    delta_net.test_prefill_is_stable_where_one_token_repeats_and_nothing_decays(delta_net_kernel)


borrow(
    globals(),
    *(test for name, test in vars(scaled).items() if name.startswith("test_")),
    sparse.test_the_indexer_gives_numpys_choice_in_passes,
    sparse.test_sparse_attention_gives_numpys_answer_round_the_ring_and_in_splits,
    sparse.test_top_k_is_exact_in_long_rows_of_any_numbers,
)
