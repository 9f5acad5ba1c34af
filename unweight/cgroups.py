"""The cores and the memory that this process may use, within the limits of its cgroups.

A limit binds from any level above the process, in version 1 or 2, and one host may mount both.
"""

import os
import re
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

PROC = Path("/proc/self")


def cores() -> int:
    """The process's affinity, or the tightest CPU quota if that is less. A part of a core counts as one."""
    count = visible_cores()
    for group in _groups("cpu"):
        words = _words(group / "cpu.max") or [
            *_words(group / "cpu.cfs_quota_us"),
            *_words(group / "cpu.cfs_period_us"),
        ]
        if len(words) == 2 and all(map(str.isdigit, words)):  # no quota is "max" or -1
            count = min(count, -(-int(words[0]) // int(words[1])))
    return count


def visible_cores() -> int:
    """The cores that libraries count, which a quota does not change."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def memory_left(resident: int) -> int | None:
    """The bytes left under the tightest limit, if there is one. `resident` are this process's own.

    Other processes of a group count against its limit. Cached files do not, since the kernel drops them.
    """
    left = []
    for group in _groups("memory"):
        words = _words(group / "memory.stat")
        stat = dict(zip(words[::2], map(int, words[1::2]), strict=True))
        limits = _numbers(group, "memory.max", "memory.high", "memory.limit_in_bytes")
        if "hierarchical_memory_limit" in stat:  # version 1 tells of the levels that a container cannot see
            limits.append(stat["hierarchical_memory_limit"])
        # In version 1, only the names with "total_" include the groups below.
        cached = sum(
            stat.get(f"total_{name}", stat.get(name, 0)) for name in ("active_file", "inactive_file")
        )
        used = sum(_numbers(group, "memory.current", "memory.usage_in_bytes")) - cached
        left += [max(limit - max(used, resident), 0) for limit in limits]
    return min(left, default=None)


def _groups(controller: str) -> Iterator[Path]:
    """The folder of the process's own group, and of each visible one above it."""
    own = {}
    for line in _read(PROC / "cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            own["cgroup" if controllers else "cgroup2"] = PurePosixPath(path)
    for line in _read(PROC / "mountinfo").splitlines():
        fields = line.split(" ")
        kind, _, options = fields[fields.index("-") + 1 :][:3]
        if kind not in own or (kind == "cgroup" and controller not in options.split(",")):
            continue
        root, mount = _unescape(fields[3]), Path(_unescape(fields[4]))
        # A container mounts its own group as the root, and may still be told the path on the host.
        below = own[kind].relative_to(root).parts if own[kind].is_relative_to(root) else ()
        for depth in range(1 if ".." in below else len(below) + 1):
            yield mount.joinpath(*below[:depth])


def _unescape(field: str) -> str:
    return re.sub(r"\\([0-7]{3})", lambda code: chr(int(code[1], 8)), field)


def _numbers(group: Path, *names: str) -> list[int]:
    return [int(word) for name in names for word in _words(group / name) if word.isdigit()]


def _words(path: Path) -> list[str]:
    return _read(path).split()


def _read(path: Path) -> str:
    """Read a cgroup's file if it exists: each version has only its own, and only Linux has any."""
    try:
        return os.fsdecode(path.read_bytes())
    except OSError:
        return ""
