"""Tells the libraries that count a host's cores of a container's CPU quota."""

import os

from unweight.cgroups import cores, visible_cores

# XLA's pools and NumPy's BLAS. The tokenizers and Xet are written in Rust, which reads the quota itself.
LIBRARY_SETTINGS = ("PJRT_NPROC", "OMP_NUM_THREADS")


def follow_quota() -> None:
    """Set the libraries' thread counts, which each reads as it starts. What the user has set stays."""
    if (count := cores()) < visible_cores():
        for name in LIBRARY_SETTINGS:
            # XLA reads NPROC too, but only where PJRT_NPROC is not set.
            if not (name == "PJRT_NPROC" and "NPROC" in os.environ):
                os.environ.setdefault(name, str(count))
