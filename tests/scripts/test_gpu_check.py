"""scripts/gpu_check.py, as far as a CPU can run it."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from acceptance.scale import FULL
from tests.unweight.hopper.weights import LLAMA_8B

ROOT = Path(__file__).parents[2]

# As on a machine that has only JAX and Flax with their usual company, and a checkout with nothing built.
BARE = """
import sys
for name in ("zstandard", "grpc", "tokenizers", "huggingface_hub", "orbax.checkpoint"):
    sys.modules[name] = None
for package in ("unweight.cpu", "infire_jax.layers", "infire_jax.kernels.attention.cpu"):
    sys.modules[f"{package}._kernels"] = None
"""


def gpu_check(folder, *flags, **environment):
    command = [sys.executable, ROOT / "scripts/gpu_check.py", *flags]
    return subprocess.run(command, cwd=folder, env=os.environ | environment, capture_output=True, text=True)


@pytest.mark.slow
def test_the_smoke_run_passes_with_nothing_built(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(BARE)
    done = gpu_check(tmp_path, "--smoke", "--json", "results.json", PYTHONPATH=str(tmp_path))
    assert done.returncode == 0, done.stdout + done.stderr
    records = {record["check"]: record for record in json.loads((tmp_path / "results.json").read_text())}
    assert all(record["ok"] for record in records.values())
    assert records["unweight engine starts"]["kernels"] == "reference"
    assert records["attention, 2 x 1 tokens of 64"]["kernel_us"] > 0
    assert records["head 256x128, batch 128"]["speed_vs_dense"] > 0
    assert records["gate_up 4x64x256 INT4, 8 rows"]["gb_per_s"] > 0
    assert records["dense decode at 1"]["unweight_vs_dense"] > 0
    assert "on a CPU" in done.stdout.splitlines()[-1]


@pytest.mark.slow
def test_without_a_gpu_it_says_so_and_fails(tmp_path):
    done = gpu_check(tmp_path)
    assert (done.returncode, done.stdout) == (1, "")
    assert "hopper kernels cannot run" in done.stderr and "Traceback" not in done.stderr


def test_a_part_that_runs_out_of_time_fails_and_the_next_is_tried(tmp_path):
    done = gpu_check(tmp_path, "--smoke", "--seconds", "0")
    assert done.returncode == 1 and done.stdout.count("ran out of time") == 4


def test_the_shapes_are_those_of_llama_8b():
    assert FULL.matrices == LLAMA_8B
