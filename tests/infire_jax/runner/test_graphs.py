"""The sampler and the graph options, compiled for an H100."""

import re

import jax
import pytest

from infire_jax.runner.graphs import FALLBACKS, compile_options
from tests.offline_programs import LLAMA_8B, offline_stage


@pytest.mark.parametrize("graphs", ["whole", *FALLBACKS.values()])
def test_this_jax_knows_every_name_in_the_options(graphs):
    assert jax.jit(abs, compiler_options=compile_options(graphs))(-1) == 1


@pytest.mark.h100
def test_the_whole_sampler_of_eight_cards_is_one_graph_with_no_sort_and_no_loop(tmp_path):
    programs = offline_stage(LLAMA_8B | {"num_hidden_layers": 1}, tensor=8)[1]
    program = programs.lower("sample", 64).compile({"xla_dump_to": str(tmp_path)})
    assert not re.search(r" (sort|while)\(|custom_call_target", program.as_text())
    (plan,) = tmp_path.glob("*.thunk_sequence_after_thunk_passes.txt")
    assert re.findall(r"^\d+: k(\w+)", plan.read_text(), re.MULTILINE) == ["CommandBuffer"]
    # A pass that kept its 15 trials apart would hold as many copies of the logits.
    assert program.memory_analysis().temp_size_in_bytes < 5 * 64 * 4 * LLAMA_8B["vocab_size"]
