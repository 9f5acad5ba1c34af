"""A stand-in for the files by which Linux tells a process of its cgroups."""

GIB = 2**30
UNLIMITED_V1 = 9223372036854771712


def fake_cgroups(folder, path, files, controllers="", root="/"):
    """Version 1 with `controllers`, else 2. Returns what stands for /proc/self."""
    mount, proc = folder / "c groups", folder / "proc"
    for name, value in files.items():
        (mount / name).parent.mkdir(parents=True, exist_ok=True)
        (mount / name).write_text(f"{value}\n")
    kind = f"cgroup cgroup rw,{controllers}" if controllers else "cgroup2 cgroup2 rw,nsdelegate"
    escaped = str(mount).replace(" ", r"\040")
    proc.mkdir()
    (proc / "cgroup").write_text(f"5:cpuset:/other\n{4 if controllers else 0}:{controllers}:{path}\n")
    (proc / "mountinfo").write_text(
        f"21 1 8:1 / {folder} rw,relatime shared:1 - ext4 /dev/sda1 rw\n"
        f"30 21 0:26 {root} {escaped} rw,nosuid shared:4 master:2 - {kind}\n"
    )
    return proc
