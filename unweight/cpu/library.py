"""Loads the library that setup.py builds, and says what it can do on this processor."""

import ctypes
import functools
import importlib.util

import jax

PATHS = ("portable", "avx2", "avx512", "avx512bf16")  # numbered as in paths.h


def load(module: str, handlers: tuple[str, ...]) -> ctypes.CDLL | str:
    """Open a built library and register its XLA handlers, or say why that is not possible."""
    spec = importlib.util.find_spec(module)
    if spec is None or spec.origin is None:
        return "the CPU kernels were not built; install a C++17 compiler and reinstall infire-jax"
    try:
        library = ctypes.CDLL(spec.origin)
        functions = {name: getattr(library, name) for name in handlers}
    except (OSError, AttributeError) as error:  # the second, from a build of an older source
        return f"the CPU kernels do not load ({error}); reinstall infire-jax"
    for name, function in functions.items():
        jax.ffi.register_ffi_target(name, jax.ffi.pycapsule(function), platform="cpu")
    return library


@functools.cache
def library() -> ctypes.CDLL | str:
    names = ("count", "allocate", "encode", "decode", "matmul", "grouped_matmul")
    return load("unweight.cpu._kernels", tuple(f"unweight_{name}" for name in names))


def unsupported() -> str | None:
    loaded = library()
    return loaded if isinstance(loaded, str) else None


def paths() -> tuple[str, ...]:
    """The instruction sets that both the library and the processor have, fastest first."""
    loaded = library()
    if isinstance(loaded, str):
        return ()
    return tuple(path for path in reversed(PATHS) if loaded.unweight_supports(PATHS.index(path)))
