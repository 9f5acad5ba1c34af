"""The host benchmark runs, and compares two checkouts."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


@pytest.mark.slow
def test_it_times_the_engines_threads_in_two_checkouts():
    flags = ["--against", ROOT, "--sequences=1", "--steps=4", "--rounds=1", "--temperature=0"]
    report = json.loads(subprocess.check_output([sys.executable, ROOT / "scripts" / "bench_host.py", *flags]))
    assert report["sequences"] == 1 and report["ratio"]["median"] > 0
    assert [name for name, each in report["ms_a_step"].items() if each["median"] > 0] == ["this", "against"]
