"""The engine's share of a card or a host, with stand-ins for NVIDIA's tool and for the card."""

from types import SimpleNamespace

import jax
import jax.numpy as jnp
import pytest

from infire_jax.distributed.group import Hosts
from infire_jax.engine.config import EngineConfig
from infire_jax.engine.startup import devices, pool_size
from infire_jax.models import read_config
from infire_jax.planner.estimate import Estimate, Subject
from infire_jax.scheduler.cache_groups import CacheGroups
from infire_sharding import MeshSpec, stage_meshes
from tests.full_size import KIMI

MIB, GIB = 2**20, 2**30
H100 = 81_559 * MIB


def card(limit, in_use=0):
    return SimpleNamespace(
        platform="gpu", memory_stats=lambda: {"bytes_limit": limit, "bytes_in_use": in_use}
    )


@pytest.fixture
def nvidia_smi(tmp_path, monkeypatch):
    def install(output):
        (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\nprintf '{output}'\n")
        (tmp_path / "nvidia-smi").chmod(0o755)

    monkeypatch.setenv("PATH", str(tmp_path))
    return install


def test_xla_gets_the_smallest_card_less_2_gib(nvidia_smi, caplog):
    nvidia_smi(r"143771, 615\n81559, 551\n")
    assert devices.xla_share() * (81_559 - 551) * MIB == pytest.approx(H100 - 2 * GIB)
    devices.report_share(card(H100 - 2 * GIB))
    assert not caplog.text
    devices.report_share(card(0.75 * H100))
    assert "XLA has only 59.7 GiB of a card of 79.6" in caplog.text


def test_a_card_of_unknown_size_is_reported(nvidia_smi, caplog):
    assert devices.xla_share() == 0.92
    nvidia_smi("[N/A], [N/A]")
    devices.report_share(card(GIB))
    assert devices.xla_share() == 0.92 and "nvidia-smi does not tell" in caplog.text


def test_the_engine_would_allocate_the_pool_that_is_planned():
    subject = Subject(read_config(KIMI), jnp.dtype("bfloat16"), None, 32, 2048)
    plan = Estimate.roomiest(subject, MeshSpec(tensor=2, pipeline=4), H100)
    stages = [[card(H100 - 2 * GIB, plan.weights(layers))] * 2 for layers in plan.stages]
    meshes = [
        SimpleNamespace(devices=SimpleNamespace(flat=cards), local_devices=cards, size=2) for cards in stages
    ]
    page_bytes = [2 * len(layers) * 64 * 1152 for layers in plan.stages]
    config = EngineConfig(max_num_seqs=32)
    sized = pool_size.size_cache(
        config, "both", subject.model, meshes, page_bytes, plan.shares.groups, Hosts()
    )
    assert sized == (plan.pages, 262_144)


def test_a_hosts_pool_does_not_follow_small_changes_in_free_memory(monkeypatch):
    def sized(free_pages, context):
        monkeypatch.setattr(pool_size, "free_memory", lambda device: free_pages * MIB)
        (mesh,) = stage_meshes(MeshSpec(), jax.devices()[:1])
        model = SimpleNamespace(context=context)
        return pool_size.size_cache(EngineConfig(), "both", model, [mesh], [MIB], CacheGroups(16), Hosts())

    assert {sized(free, 8192) for free in range(6200, 7100, 37)} == {(1536, 8192)}
    assert sized(6800, 1600 * 16) == (1600, 1600 * 16)  # the rounding costs no context
