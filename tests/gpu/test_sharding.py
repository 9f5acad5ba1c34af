"""Collectives, pipelines and KV transfer between cards. A layout that lacks cards is skipped."""

import pytest

from infire_jax import MeshSpec, ShardingSpec
from tests.checkpoints import write_checkpoint
from tests.infire_jax.engine import test_sharded
from tests.infire_jax.engine.test_sharded import sharding

pytestmark = [pytest.mark.gpu, pytest.mark.transformers]

LAYOUTS = {
    "tensor 2": sharding(tensor=2),
    "pipeline 2, backwards": sharding(pipeline=2, devices=[1, 0]),
    "prefill and decode": ShardingSpec(prefill=MeshSpec(), decode=MeshSpec()),
    "2 x 2": sharding(tensor=2, pipeline=2),
    "tensor 8": sharding(tensor=8),
}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("awkward"), **test_sharded.AWKWARD | {"head_dim": 64})


@pytest.mark.parametrize("spec", LAYOUTS.values(), ids=LAYOUTS)
def test_a_layout_meets_the_bound(model, needs_cards, without_fallback, spec):
    needs_cards(sum(mesh.size for mesh in spec.meshes("both").values()))
    test_sharded.test_sizes_that_do_not_divide_meet_the_bound(model, spec)
