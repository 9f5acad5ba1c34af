"""Limits, read from folders that are laid out as the kernel's documentation of cgroups says."""

import pytest

from tests.cgroups import GIB, UNLIMITED_V1, fake_cgroups
from unweight import cgroups

V1 = {"cpu": "cpu,cpuacct", "memory": "memory"}


@pytest.fixture
def host(tmp_path, monkeypatch):
    monkeypatch.setattr(cgroups, "PROC", tmp_path / "proc")
    monkeypatch.setattr("os.sched_getaffinity", lambda _: range(64), raising=False)
    return lambda *arguments, **keywords: fake_cgroups(tmp_path, *arguments, **keywords)


@pytest.mark.parametrize(
    ("above", "own", "cores"),
    [
        ("max 100000", "max 100000", 64),
        ("300000 100000", "max 100000", 3),
        ("800000 100000", "75000 50000", 2),
        ("10000 100000", "400000 100000", 1),
        ("max 100000", "9900000 100000", 64),
    ],
)
def test_the_tightest_quota_of_version_2(host, above, own, cores):
    host("/pod/app", {"pod/cpu.max": above, "pod/app/cpu.max": own, "other/cpu.max": "1000 100000"})
    assert cgroups.cores() == cores


@pytest.mark.parametrize(("above", "own", "cores"), [(-1, -1, 64), (250000, -1, 3), (800000, 200000, 2)])
def test_the_tightest_quota_of_version_1(host, above, own, cores):
    files = {"pod/cpu.cfs_quota_us": above, "pod/app/cpu.cfs_quota_us": own}
    files |= {f"{group}/cpu.cfs_period_us": 100000 for group in ("pod", "pod/app")}
    host("/pod/app", files, controllers=V1["cpu"])
    assert cgroups.cores() == cores


@pytest.mark.parametrize(
    ("files", "left"),
    [
        ({"pod/app/memory.max": "max"}, None),
        ({"pod/app/memory.max": 8 * GIB}, 7),
        ({"memory.max": 4 * GIB, "pod/memory.max": 6 * GIB, "pod/app/memory.max": 8 * GIB}, 3),
        ({"pod/app/memory.max": 8 * GIB, "pod/app/memory.high": 6 * GIB}, 5),
        ({"pod/app/memory.max": GIB // 2}, 0),
        ({"pod/app/memory.max": 8 * GIB, "pod/memory.max": 16 * GIB, "pod/memory.current": 14 * GIB}, 2),
        (
            {
                "pod/memory.max": 16 * GIB,
                "pod/memory.current": 16 * GIB,
                "pod/memory.stat": f"anon {5 * GIB}\nactive_file {GIB}\ninactive_file {10 * GIB}",
            },
            11,
        ),
    ],
    ids=["none", "own", "above", "high", "exceeded", "a neighbour's use", "cached files"],
)
def test_the_memory_left_in_version_2(host, files, left):
    host("/pod/app", files)
    assert cgroups.memory_left(resident=GIB) == (left and left * GIB)


def test_the_memory_left_in_version_1(host):
    files = {
        "pod/memory.limit_in_bytes": 8 * GIB,
        "pod/memory.usage_in_bytes": 7 * GIB,
        "pod/memory.stat": f"inactive_file 0\ntotal_inactive_file {4 * GIB}",
        "pod/app/memory.limit_in_bytes": UNLIMITED_V1,
    }
    host("/pod/app", files, controllers=V1["memory"])
    assert cgroups.memory_left(resident=GIB) == 5 * GIB


def test_version_1_tells_of_a_limit_above_the_container(host):
    files = {"memory.limit_in_bytes": UNLIMITED_V1, "memory.stat": f"hierarchical_memory_limit {4 * GIB}"}
    host("/docker/1f", files, controllers=V1["memory"], root="/docker/1f")
    assert cgroups.memory_left(resident=GIB) == 3 * GIB


@pytest.mark.parametrize(
    ("path", "root", "cores"),
    [
        ("/", "/", 4),
        ("/docker/1f/app", "/docker/1f", 2),
        ("/elsewhere", "/docker/1f", 4),
        ("/../app", "/", 4),
    ],
)
def test_a_container_sees_its_own_group_as_the_root(host, path, root, cores):
    host(path, {"cpu.max": "400000 100000", "app/cpu.max": "200000 100000"}, root=root)
    assert cgroups.cores() == cores


def test_without_cgroups_nothing_is_limited(host):
    assert (cgroups.cores(), cgroups.memory_left(resident=GIB)) == (64, None)
