"""Loads the C++ library of an op, which setup.py builds from the op's cpu/ folder."""

import functools

from unweight.cpu.library import library, load


@functools.cache
def load_kernels(package: str, handlers: tuple[str, ...]) -> str | None:
    """Register the XLA handlers of a package's library, or say why that is not possible.

    The library exports `infire_use_threads`, through which it is lent the matmul's workers. Workers of its
    own would fight them for the cores as they spin.
    """
    matmul, kernels = library(), load(f"{package}._kernels", handlers)
    if isinstance(matmul, str):
        return matmul
    if isinstance(kernels, str):
        return kernels
    kernels.infire_use_threads(matmul.unweight_parallel_for)
    return None
