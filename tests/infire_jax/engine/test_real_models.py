"""Accuracy and memory on the SmolLM2 models."""

import json
import subprocess
import sys

import pytest

from infire_jax import LLM
from tests.reference import SMOL, assert_within_bound, prose

pytestmark = pytest.mark.slow

LOAD = """
import json, sys, infire_jax
memory = infire_jax.LLM(sys.argv[1]).memory()
peak = 1024 * int(next(line for line in open("/proc/self/status") if "VmHWM" in line).split()[1])
print(json.dumps([memory.weight_bytes, memory.dense_weight_bytes, peak]))
"""


@pytest.mark.transformers
def test_log_probabilities_are_as_close_to_float32_as_those_of_transformers():
    with LLM(SMOL) as llm:
        assert_within_bound(llm, SMOL, [prose("execmodel", 30), prose("compound", 2500)], 96)


@pytest.mark.parametrize(
    ("size", "parameters"), [("135M", 134_515_008), ("360M", 361_821_120), ("1.7B", 1_711_376_384)]
)
def test_weights_take_a_quarter_less_and_loading_little_more(size, parameters):
    command = [sys.executable, "-c", LOAD, f"HuggingFaceTB/SmolLM2-{size}-Instruct"]
    resident, dense, peak = json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)
    print(f"{size}: {resident / dense:.2%} of BF16, and a peak {(peak - resident) / 1e9:.2f} GB above that")
    assert dense == 2 * parameters
    assert resident <= 0.765 * dense
    assert peak < resident + 1.5e9
