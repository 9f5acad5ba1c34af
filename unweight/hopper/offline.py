"""Compile for Hopper cards on a machine that has none. Nothing here runs a program.

It needs a CUDA plugin of JAX, `ptxas` and `nvdisasm`, all from PyPI (see `requirements/`), and no driver.
"""

from __future__ import annotations

import dataclasses
import functools
import hashlib
import importlib.util
import os
import re
import subprocess
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest import mock

import jax
import numpy as np
from jax.experimental import topologies
from jax.extend.mlir import ir


@dataclasses.dataclass(frozen=True)
class Card:
    description: str
    memory_bytes: int
    bytes_per_second: int


CARDS = {
    "H100": Card("NVIDIA H100 80GB HBM3", 84_942_979_072, 3_352_320_000_000),
    "H200": Card("NVIDIA H200", 150_023_700_480, 4_814_304_000_000),
}

_TARGET = """
gpu_device_info {{
  threads_per_block_limit: 1024 threads_per_warp: 32 threads_per_core_limit: 2048
  shared_memory_per_block: 49152 shared_memory_per_block_optin: 232448 shared_memory_per_core: 233472
  registers_per_core_limit: 65536 registers_per_block_limit: 65536
  driver_version: "13.0.0" runtime_version: "13.0.0"
  core_count: 132 fpus_per_core: 128 clock_rate_ghz: 1.98 l2_cache_size: 52428800
  block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
  memory_bandwidth: {card.bytes_per_second} device_memory_size: {card.memory_bytes}
  cuda_compute_capability {{ major: 9 feature_extension: ACCELERATED_FEATURES }}
}}
platform_name: "CUDA" device_description_str: "{card.description}"
"""

_ASSUMED_SHARE = 0.8  # of a card's memory, which XLA takes for its limit if it has no allocator to ask

# Where NVIDIA's wheels put their programs, under the namespace package `nvidia`.
_TOOL_FOLDERS = ("cuda_nvcc/bin", "cu13/bin")


@dataclasses.dataclass(frozen=True)
class MachineCode:
    """One Mosaic GPU kernel, assembled for sm_90a."""

    name: str
    registers: int
    spill_bytes: int
    shared_bytes: int
    warnings: tuple[str, ...]  # ptxas warns, for one, when it has to serialize wgmma instructions
    ptx: str = dataclasses.field(repr=False)
    sass: str = dataclasses.field(repr=False)


def missing() -> str | None:
    """What this installation lacks to compile for a card, if anything."""
    if not any(importlib.util.find_spec(f"jax_cuda{major}_plugin") for major in (12, 13)):
        return "no CUDA plugin of JAX is installed"
    absent = [name for name in ("ptxas", "nvdisasm") if _find_tool(name) is None]
    return f"NVIDIA's wheels with {' and '.join(absent)} are not installed" if absent else None


@functools.cache
def devices(count: int = 1, card: str = "H100", usable_bytes: int | None = None) -> tuple[Any, ...]:
    """The cards of one host. Meshes of them can be compiled for, but hold no data.

    `usable_bytes` stands for the limit of the allocator, which XLA learns from a real card and plans within.
    """
    if card not in CARDS or not 1 <= count <= 8:
        raise ValueError(f"a host has 1 to 8 cards of {' or '.join(CARDS)}, not {count} of {card}")
    if reason := missing():
        raise RuntimeError(f"cannot compile for an {card}: {reason}")
    _use_toolkit_of_wheels()
    described = CARDS[card]
    if usable_bytes is not None:
        described = dataclasses.replace(described, memory_bytes=round(usable_bytes / _ASSUMED_SHARE))
    target = _TARGET.format(card=described)
    # The platform must be named: the default looks for a TPU.
    host = topologies.get_topology_desc(card, "cuda", target_config=target, topology=f"1x1x{count}")
    return tuple(host.devices)


def lower(function: Callable[..., Any], *arguments: Any, card: str = "H100") -> jax.stages.Lowered:
    """Lower a function, jitted or not, on pytrees of arrays or `jax.ShapeDtypeStruct`s.

    A leaf that is already sharded over `devices()` keeps its sharding. The others go to the first card.
    """
    first = jax.NamedSharding(jax.sharding.Mesh(np.array(devices(1, card)), ("card",)), jax.P())

    def place(leaf: Any) -> jax.ShapeDtypeStruct:
        placed = isinstance(leaf, jax.ShapeDtypeStruct) and leaf.sharding is not None
        return leaf if placed else jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=first)

    jitted: Any = function if hasattr(function, "lower") else jax.jit(function)
    return jitted.lower(*jax.tree.map(place, arguments))


def compile(function: Callable[..., Any], *arguments: Any, card: str = "H100") -> jax.stages.Compiled:
    """The whole program, for its `memory_analysis()` and `as_text()`. Arguments as for `lower`."""
    return lower(function, *arguments, card=card).compile()


def machine_code(function: Callable[..., Any], *arguments: Any, card: str = "H100") -> list[MachineCode]:
    """Every distinct Mosaic GPU kernel of the program. Arguments as for `lower`."""
    devices(1, card)  # first, so that what it sets in the environment outlives the patch
    with tempfile.TemporaryDirectory() as folder, mock.patch.dict(os.environ, MOSAIC_GPU_DUMP_TO=folder):
        # To dump, the plugin wants nvdisasm and libdevice under one root, which CUDA 12's wheels do not give.
        Path(folder, "bin").symlink_to(_tool("nvdisasm").parent)
        Path(folder, "nvvm").symlink_to(_tool("ptxas").parents[1] / "nvvm")
        os.environ["MOSAIC_GPU_CUDA_ROOT"] = folder
        # Kernels are dumped as they are lowered and compiled, so no cache may answer for either step.
        lowered = lower(lambda *fresh: function(*fresh), *arguments, card=card)
        _salt_kernels(lowered)
        lowered.compile()
        kernels = [_read_dump(ptx) for ptx in sorted(Path(folder).glob("*.ptx"))]
    return list({kernel.sass: kernel for kernel in kernels}.values())


def _salt_kernels(lowered: jax.stages.Lowered) -> None:
    """Give each kernel a new identity: the plugin compiles a hash only once in a process."""
    module: Any = lowered.compiler_ir()
    salt = os.urandom(16)

    def visit(operation: Any) -> Any:
        if "mhlo.backend_config" in operation.attributes:
            config = {entry.name: entry.attr for entry in operation.attributes["mhlo.backend_config"]}
            if "kernel_hash" in config:
                salted = hashlib.sha256(salt + config["kernel_hash"].value_bytes).digest()
                config["kernel_hash"] = ir.StringAttr.get(salted)
                operation.attributes["mhlo.backend_config"] = ir.DictAttr.get(config)
        return ir.WalkResult.ADVANCE

    with module.context:
        module.operation.walk(visit)


def _read_dump(ptx: Path) -> MachineCode:
    cubin = ptx.with_suffix(".cubin")
    log = _run("ptxas", "-arch=sm_90a", "-v", ptx, "-o", cubin).stderr
    passes = ptx.with_suffix(".mlir-passes.log").read_text()
    size = _first(r"dynamic_shared_memory_size (%\w+)", passes)
    return MachineCode(
        name=_first(r"entry function '(\w+?)(?:_mosaic_gpu_kernel)?'", log),
        registers=int(_first(r"Used (\d+) registers", log)),
        spill_bytes=int(_first(r"(\d+) bytes spill stores", log)),
        shared_bytes=int(_first(rf"{size} = arith.constant (\d+)", passes)),
        warnings=tuple(line for line in log.splitlines() if re.search(r"warning|\(C\d{4}\)", line)),
        ptx=ptx.read_text(),
        sass=_run("nvdisasm", "-c", cubin).stdout,
    )


def _first(pattern: str, text: str) -> str:
    if match := re.search(pattern, text):
        return match[1]
    raise RuntimeError(f"the compiler's output has nothing like {pattern!r}")


def _run(tool: str, *arguments: str | Path) -> subprocess.CompletedProcess[str]:
    return subprocess.run([_tool(tool), *arguments], capture_output=True, text=True, check=True)


@functools.cache
def _use_toolkit_of_wheels() -> None:
    """Prefer the wheels to a system toolkit, so that a compile gives the same result on every machine."""
    folders = [_tool(name).parent for name in ("ptxas", "nvdisasm")]
    os.environ["PATH"] = os.pathsep.join([*map(str, folders), os.environ.get("PATH", "")])
    # JAX takes the folder of nvdisasm's wheel for its toolkit, and then misses CUDA 12's ptxas beside it.
    importlib.import_module("jax.experimental.mosaic.gpu")  # it sets the variable below when first imported
    jax._src.lib.cuda_path = os.environ["MOSAIC_GPU_CUDA_ROOT"] = str(folders[0].parent)


def _tool(name: str) -> Path:
    if path := _find_tool(name):
        return path
    raise RuntimeError(f"NVIDIA's wheel with {name} is not installed")


def _find_tool(name: str) -> Path | None:
    wheels = importlib.util.find_spec("nvidia")
    roots = (wheels.submodule_search_locations or []) if wheels else []
    paths = (Path(root, folder, name) for folder in _TOOL_FOLDERS for root in roots)
    return next((path for path in paths if path.exists()), None)
