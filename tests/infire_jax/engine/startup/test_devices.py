"""The engine's share of a card or a host, with stand-ins for the card, and the devices that it lies on."""

from types import SimpleNamespace

import jax
import jax.numpy as jnp
import pytest

from infire_jax import LLM, ConfigError, load_model
from infire_jax.distributed.group import Hosts
from infire_jax.engine.config import EngineConfig
from infire_jax.engine.startup import pool_size
from infire_jax.models import read_config
from infire_jax.planner.estimate import Estimate, Subject
from infire_jax.scheduler.cache_groups import CacheGroups
from infire_sharding import MeshSpec, stage_meshes
from tests.full_size import KIMI, changed

MIB, GIB = 2**20, 2**30
H100 = 81_559 * MIB


def card(limit, in_use=0):
    return SimpleNamespace(
        platform="gpu", memory_stats=lambda: {"bytes_limit": limit, "bytes_in_use": in_use}
    )


@pytest.mark.parametrize(("tensor", "pipeline", "outside"), [(1, 8, 2), (2, 4, 4.0625), (8, 2, 5.75)])
def test_the_engine_would_allocate_the_pool_that_is_planned(tensor, pipeline, outside):
    subject = Subject(read_config(changed(KIMI, num_hidden_layers=56)), jnp.dtype("bfloat16"), None, 32, 2048)
    plan = Estimate.roomiest(subject, MeshSpec(tensor=tensor, pipeline=pipeline), H100)
    assert plan.outside_xla == outside * GIB <= plan.reserve - 0.0499 * H100
    stages = [[card(H100 - plan.outside_xla, plan.weights(layers))] * tensor for layers in plan.stages]
    meshes = [
        SimpleNamespace(devices=SimpleNamespace(flat=cards), local_devices=cards, size=tensor)
        for cards in stages
    ]
    page_bytes = [tensor * len(layers) * 64 * 1152 for layers in plan.stages]
    config = EngineConfig(max_num_seqs=32)
    sized = pool_size.size_cache(
        config, "both", subject.model, meshes, page_bytes, plan.shares.groups, Hosts()
    )
    assert sized == (plan.pages, 262_144)


@pytest.mark.parametrize("given", ["5,2", " 5, 2", [5, 2], (5, 2)], ids=repr)
def test_devices_are_numbers_in_a_text_or_a_list(given):
    assert EngineConfig(devices=given).devices == (5, 2)
    assert EngineConfig(devices=0).devices == (0,)


@pytest.mark.parametrize(
    "given", ["", "a", "0,", "-1", "0,0", [], [1.5], True, "9" * 5000], ids=lambda given: repr(given)[:8]
)
def test_other_devices_are_refused(given):
    with pytest.raises(ConfigError, match="devices"):
        EngineConfig(devices=given)


def test_an_engine_and_a_model_lie_on_the_devices_that_are_named(tiny_model, caplog):
    with LLM(tiny_model, devices="5,2", pipeline_parallel_size=2) as llm:
        assert [stage.devices for stage in llm.stages()] == [("cpu:5",), ("cpu:2",)]
        pools = [stage.pools[0] for stage in llm._engine.runners["both"].stages.values()]
        assert [pool.devices() for pool in pools] == [{jax.devices()[5]}, {jax.devices()[2]}]
    assert "devices are used" not in caplog.text
    model = load_model(tiny_model, devices=[6, 7])
    assert {device.id for leaf in jax.tree.leaves(model) for device in leaf.devices()} == {6}
    assert "only 1 of the 2 devices are used" in caplog.text


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"devices": 8}, "device 8 is asked for.*--cpu-devices 9"),
        ({"devices": 3, "tensor_parallel_size": 2}, "needs 2 devices, but devices names 1"),
    ],
)
def test_devices_that_are_missing_or_too_few_are_named(tiny_model, options, message):
    with pytest.raises(ConfigError, match=message):
        LLM(tiny_model, **options)


def test_a_hosts_pool_does_not_follow_small_changes_in_free_memory(monkeypatch):
    def sized(free_pages, context):
        monkeypatch.setattr(pool_size, "free_memory", lambda device: free_pages * MIB)
        (mesh,) = stage_meshes(MeshSpec(), jax.devices()[:1])
        model = SimpleNamespace(context=context)
        return pool_size.size_cache(EngineConfig(), "both", model, [mesh], [MIB], CacheGroups(16), Hosts())

    assert {sized(free, 8192) for free in range(6200, 7100, 37)} == {(1536, 8192)}
    assert sized(6800, 1600 * 16) == (1600, 1600 * 16)  # the rounding costs no context
