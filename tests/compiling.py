"""Most of a test's time is XLA making fast code for a tiny model, so by default it is told not to.

The programs are the same but for their machine code. A test whose subject is that code, such as its rounding
or its memory, has the marker `optimized`, as has in effect every compile for an H100.
"""

import functools
import os

import pytest


@functools.cache
def hasty_options():
    import jax
    from jax._src import compiler

    # XLA reads XLA_FLAGS once. After this, the variable reaches only the processes that a test starts.
    compiler.get_compile_options(1, 1, backend=jax.devices()[0].client)
    options = {
        "xla_backend_optimization_level": 0,
        "xla_llvm_disable_expensive_passes": True,
        "xla_cpu_parallel_codegen_split_count": 1,  # each of the usual 32 parts sets LLVM up again
    }
    return options | ({"xla_cpu_use_fusion_emitters": False} if jax.__version_info__ < (0, 11) else {})


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item):
    """A hook, so that it covers the fixtures of a wider scope too."""
    if item.get_closest_marker("optimized") or item.get_closest_marker("h100"):
        return (yield)
    if item.get_closest_marker("gpu") and not item.config.getoption("gpu_on_cpu"):
        return (yield)
    from jax._src import compiler

    options, usual = hasty_options(), compiler.get_compile_options

    def hasty(*arguments, env_options_overrides=None, **keywords):
        return usual(*arguments, env_options_overrides=options | (env_options_overrides or {}), **keywords)

    flags = [f"--{name}={str(value).lower()}" for name, value in options.items()]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(compiler, "get_compile_options", hasty)
        patch.setenv("XLA_FLAGS", " ".join([*flags, *os.environ.get("XLA_FLAGS", "").split()]))
        return (yield)
