"""Compile the GPU kernels for an H100, with no GPU, and report on their machine code. Nothing is run."""

import argparse
import functools
import json
import os
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

os.environ["JAX_PLATFORMS"] = "cpu"
sys.path.insert(0, str(Path(__file__).resolve().parents[1]))  # it needs nothing installed or built

import jax
import jax.numpy as jnp
import numpy as np

import unweight
from infire_jax.layers.attention.hopper import HopperAttention
from infire_jax.layers.attention.paged import Batch
from unweight import api
from unweight.hopper import Hopper, offline, sass
from unweight.layouts.fragments import count_tiles

SMOLLM2_ESCAPES_PER_WEIGHT = 6.9e-5  # over all matrices of SmolLM2-1.7B-Instruct; a test counts them again

Entry = dict[str, Any]


def describe(kernel: offline.MachineCode, case: str) -> Entry:
    return {
        "name": kernel.name,
        "case": case,
        "registers": kernel.registers,
        "spill_bytes": kernel.spill_bytes,
        "shared_bytes": kernel.shared_bytes,
        "hgmma": kernel.sass.count("HGMMA"),
        "warnings": list(kernel.warnings),
    }


def matmul(shape: tuple[int, int], tokens: int) -> Iterator[Entry]:
    packed = api.abstract(shape, jnp.bfloat16, Hopper(), escapes=0)
    x = jax.ShapeDtypeStruct((tokens, shape[1]), jnp.bfloat16)
    choice = Hopper().choice(shape, tokens)
    tiles = choice.tiles_per_warpgroup(count_tiles(shape)[1])
    for kernel in offline.machine_code(unweight.matmul, x, packed):
        count = sass.instructions_per_weight(kernel.sass, tiles, SMOLLM2_ESCAPES_PER_WEIGHT)
        case = f"{shape[0]}x{shape[1]}, batch {tokens}, {choice}"
        yield describe(kernel, case) | {"instructions_per_weight": round(count, 2)}


def attention(tokens: int, sequences: int) -> Iterator[Entry]:
    """A layer of Llama-3.1-8B."""

    def integers(*shape: int) -> Any:
        return jax.ShapeDtypeStruct(shape, jnp.int32)

    kernels, dtype = HopperAttention(), np.dtype(jnp.bfloat16)
    q = jax.ShapeDtypeStruct((tokens, 32, 128), jnp.float32)
    kv = jax.ShapeDtypeStruct((tokens, 8, 128), dtype)
    tables = integers(sequences, 128)
    batch = Batch(integers(tokens), integers(tokens), integers(sequences + 1), tables, tokens == sequences)
    step = (q, kv, kv, kernels.pool(1024, 8, 128, dtype), batch, integers(tokens))
    for kernel in offline.machine_code(functools.partial(kernels, scale=128**-0.5), *step):
        yield describe(kernel, f"32 heads of 128 in 8 groups, {tokens} tokens of {sequences} sequences")


# The matrix is the smallest of SmolLM2-1.7B, where starting a block weighs most on the count.
PROGRAMS: list[Callable[[], Iterator[Entry]]] = [
    functools.partial(matmul, (2048, 2048), tokens=1),
    functools.partial(matmul, (2048, 2048), tokens=2048),
    functools.partial(matmul, (2048, 2048), tokens=4096),
    functools.partial(attention, tokens=32, sequences=32),
    functools.partial(attention, tokens=2048, sequences=16),
]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", action="store_true", help="print a JSON list, not a table")
    arguments = parser.parse_args()
    if reason := offline.missing():
        sys.exit(f"cannot compile for an H100: {reason}; see docs/gpu.md")
    entries = [entry for program in PROGRAMS for entry in program()]
    if arguments.json:
        print(json.dumps(entries, indent=2))
        return
    columns = ("name", "registers", "spill_bytes", "shared_bytes", "instructions_per_weight", "case")
    rows = [columns, *([str(entry.get(column, "")) for column in columns] for entry in entries)]
    widths = [max(map(len, cells)) for cells in zip(*rows, strict=True)]
    for row in rows:
        print("  ".join(map(str.ljust, row, widths)).rstrip())


if __name__ == "__main__":
    main()
