"""Which cards a process takes, with stand-ins for nvidia-smi and for the devices that JAX would then open."""

import dataclasses
import os
import uuid
from types import SimpleNamespace

import jax
import pytest

from infire_jax import ConfigError, MeshSpec
from infire_jax.engine.config import EngineConfig
from infire_jax.engine.startup import cards, devices
from infire_jax.engine.startup.placement import sharding_of
from infire_serve.cli import build_parser
from infire_serve.engine_flags import engine_options
from tests.docs.pages import ROOT, Page, commands

MIB, GIB = 2**20, 2**30
H100, DRIVER, FULL = 81_559, 551, 80_000  # in MiB


@dataclasses.dataclass
class Process:
    opened: list[int] | None  # None is all
    share: float
    meshes: dict[str, list[int]]
    locks: dict


class Machine:
    def __init__(self, folder, monkeypatch):
        self.folder, self.monkeypatch, self.processes = folder, monkeypatch, []

    def install(self, *used, kinds=None):
        self.uuids = [f"GPU-{uuid.uuid4()}" for _ in used]
        kinds = kinds or [("H100", H100)] * len(used)
        rows = zip(self.uuids, kinds, used, strict=True)
        self.prints("".join(f"{id}, {name}, {size}, {DRIVER}, {held}\\n" for id, (name, size), held in rows))

    def prints(self, text):
        (self.folder / "nvidia-smi").write_text(f"#!/bin/sh\nprintf '{text}'\n")
        (self.folder / "nvidia-smi").chmod(0o755)

    def start(self, role="both", hosts=1, keep_others=False, environment=(), **options):
        """As a new process would, up to its meshes. It keeps its locks."""
        config, settings = EngineConfig(**options), {}
        specs = sharding_of(config).meshes(role)
        with self.monkeypatch.context() as patch:
            patch.setattr(os, "environ", {"PATH": str(self.folder), **dict(environment)})
            patch.setattr(cards, "taken", locks := {})
            patch.setattr(jax.config, "update", settings.__setitem__)
            patch.setattr(devices, "stage_meshes", numbers_in)
            devices.choose_cards(config, specs.values(), hosts, keep_others)
            opened = settings.get("jax_cuda_visible_devices")
            opened = opened and [int(number) for number in opened.split(",")]
            found = [SimpleNamespace(platform="gpu", local_hardware_id=n) for n in opened or range(8)]
            meshes = devices.meshes_on(found, config, specs) if hosts == 1 else {}
            self.processes.append(Process(opened, cards.own_share(), meshes, locks))
        return self.processes[-1]

    def stop(self, process):
        for lock in filter(None, process.locks.values()):
            lock.close()


def numbers_in(spec, available):
    return [available[place].local_hardware_id for place in spec.devices or range(spec.size)]


@pytest.fixture
def machine(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    yield (machine := Machine(tmp_path, monkeypatch))
    for process in machine.processes:
        machine.stop(process)


def test_the_manuals_workers_take_a_card_each_even_if_they_start_together(machine):
    machine.install(0, 0)
    blocks = [block for _, block in Page(ROOT / "docs/disaggregation.md").blocks if "infire route" in block]
    workers = [build_parser().parse_args(words[1:]) for words in commands(blocks[0]) if words[1] == "serve"]
    started = [machine.start(each.role, **engine_options(each)) for each in workers]
    assert [(each.opened, each.meshes) for each in started] == [
        ([0], {"prefill": [0]}),
        ([1], {"decode": [1]}),
    ]
    with pytest.raises(ConfigError, match=r"card 0 \(H100\) is taken by another.*; card 1"):
        machine.start()
    machine.stop(started[1])
    assert machine.start().opened == [1]


def test_idle_cards_come_first_and_a_full_one_is_never_opened(machine):
    machine.install(FULL, 20_000, 500, 0)
    library = machine.start(keep_others=True)
    assert (library.opened, library.meshes) == ([1, 2, 3], {"both": [2]})
    assert machine.start(tensor_parallel_size=2).meshes == {"both": [1, 3]}


def test_a_full_card_is_refused_with_the_cause_and_the_cures_and_leaves_no_lock(machine):
    machine.install(0, FULL)
    with pytest.raises(ConfigError) as refusal:
        machine.start(tensor_parallel_size=2)
    for words in ("card 1 (H100) is full, with 1.0 GiB free of 79.6", "--devices", "FRACTION=0.45"):
        assert words in str(refusal.value)
    with pytest.raises(ConfigError, match=r"card 1 .* is full"):
        machine.start(devices="1")
    assert machine.start().opened == [0]


def test_the_flag_and_a_sharding_name_cards_and_only_those_are_opened(machine):
    machine.install(*[0] * 8)
    assert machine.start(devices="7,6", pipeline_parallel_size=2).meshes == {"both": [7, 6]}
    file = ROOT / "examples/sharding/disaggregated.toml"
    worker = machine.start("decode", sharding=file)
    assert (worker.opened, worker.meshes) == ([2, 3], {"decode": [2, 3]})
    assert machine.start(sharding=file, devices="4,5,0,1").meshes == {"prefill": [4, 5], "decode": [0, 1]}
    with pytest.raises(ConfigError, match="names card 8, but there are only cards 0, 1"):
        machine.start(devices="8")


def test_hosts_on_one_machine_take_the_cards_that_they_name(machine):
    machine.install(0, 0, 0, 0)
    ranks = [machine.start(hosts=2, devices=own, tensor_parallel_size=4) for own in ("0,1", "2,3")]
    assert [rank.opened for rank in ranks] == [[0, 1], [2, 3]]


def test_numbers_count_within_cuda_visible_devices(machine):
    machine.install(0, FULL, 0)
    for setting in ("1,2", f"{machine.uuids[1][:12]},{machine.uuids[2]}", "1,2,7,0"):
        process = machine.start(environment={"CUDA_VISIBLE_DEVICES": setting})
        assert process.opened == [1]
        with pytest.raises(ConfigError, match="taken by another"):
            machine.start(devices="2")
        machine.stop(process)


def test_processes_share_a_card_where_each_has_a_share_that_is_free(machine):
    half = {"XLA_PYTHON_CLIENT_MEM_FRACTION": "0.45"}
    machine.install(37_000)
    assert [machine.start(environment=half).share for _ in range(2)] == [0.45, 0.45]
    machine.install(50_000)
    with pytest.raises(ConfigError, match="is full"):
        machine.start(environment=half)


@pytest.mark.parametrize(("tensor", "used", "left"), [(1, 0, 2), (1, 9000, 2), (2, 0, 4.0625), (8, 0, 5.75)])
def test_xla_gets_what_is_free_less_the_room_for_cuda_and_nccl(machine, tensor, used, left):
    machine.install(*[used] * 8)
    share = machine.start(tensor_parallel_size=tensor).share
    assert share * (H100 - DRIVER) == pytest.approx(H100 - used - 1024 * left)


def test_cards_of_several_kinds_are_told_apart_only_in_the_order_of_the_bus(machine):
    machine.install(0, 0, kinds=[("H200", 143_771), ("H100", H100)])
    blind = machine.start()
    assert blind.opened is None and blind.share * (H100 - DRIVER) == pytest.approx(H100 - 2048)
    known = machine.start(environment={"CUDA_DEVICE_ORDER": "PCI_BUS_ID"})
    assert known.opened == [0] and known.share * (143_771 - DRIVER) == pytest.approx(143_771 - 2048)


@pytest.mark.parametrize("listing", [None, "GPU-1, GB10, [N/A], [N/A], [N/A]", "No devices, at all"])
def test_a_card_of_unknown_size_still_follows_the_flag_and_is_reported(machine, listing, caplog):
    if listing:
        machine.prints(listing)
    process = machine.start(devices="3")
    assert (process.opened, process.share) == ([3], 0.92)
    assert machine.start(tensor_parallel_size=8).share < 0.85
    devices.report_share(card_of(GIB), 1)
    assert "nvidia-smi does not tell" in caplog.text


def card_of(limit):
    return SimpleNamespace(platform="gpu", device_kind="H100", memory_stats=lambda: {"bytes_limit": limit})


def test_a_share_that_is_not_the_plans_is_reported(machine, caplog):
    machine.install(0)
    devices.report_share(card_of(H100 * MIB - 2 * GIB), 1)
    assert not caplog.text
    devices.report_share(card_of(0.75 * H100 * MIB), 1)
    assert "XLA has only 59.7 GiB of a card of 79.6" in caplog.text
    devices.report_share(card_of(H100 * MIB - 2 * GIB), 8)
    assert "XLA leaves 2.0 GiB of a card where CUDA and NCCL may need 5.8" in caplog.text


def test_a_second_engine_is_told_that_jax_has_left_its_card_closed():
    opened = [SimpleNamespace(platform="gpu", local_hardware_id=1)]
    with pytest.raises(ConfigError, match="only device 1; JAX opens its cards once"):
        devices.meshes_on(opened, EngineConfig(devices=0), {"both": MeshSpec()})


def test_a_process_that_stays_on_the_cpu_minds_no_card(machine):
    machine.install(FULL)
    assert devices.find_devices(EngineConfig(), [MeshSpec()])[0].platform == "cpu"
    assert not cards.taken
