import subprocess
import sys

import pytest

from tests.checkpoints import write_checkpoint


@pytest.mark.slow
def test_the_benchmark_runs_and_finds_the_bundle_smaller_than_plain_zstd(tmp_path):
    command = [sys.executable, "-m", "scripts.bench_bundle", write_checkpoint(tmp_path), "--rounds", "1"]
    lines = subprocess.check_output(command, text=True).splitlines()
    sizes = {line[:8].strip(): float(line[8:].split("%")[0]) for line in lines[2:4]}
    assert 66 < sizes["bundle"] < sizes["zstd -3"] < 100
