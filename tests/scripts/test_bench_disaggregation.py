import re
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.slow
def test_the_benchmark_runs_on_workers(tiny_model):
    command = [
        sys.executable,
        Path(__file__).parents[2] / "scripts" / "bench_disaggregation.py",
        "load",
        "prefix",
        "wire",
    ]
    command += [
        "--model",
        tiny_model,
        "--setups",
        "workers",
        "--streams=1",
        "--rounds=1",
        "--worker-chunk=16",
    ]
    command += ["--prompt-tokens=160", "--stream-tokens=200", "--seconds=1", "--interval=0.5"]
    output = subprocess.check_output(command, text=True)
    assert re.search(r"workers: gap p50 .* of 2 prompts", output)
    assert re.search(r"workers: first token .* 160 tokens cached.* same reply in 1 of 1", output)
    assert 60 < float(re.search(r"compressed: ([\d.]+)%", output)[1]) < 75
