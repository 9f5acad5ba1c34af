"""The real SmolLM3-3B, which thinks and calls tools."""

import json
from types import SimpleNamespace

import pytest

from infire_jax import LLM, SamplingParams
from tests.reference import errors, prose

pytestmark = [pytest.mark.large, pytest.mark.slow, pytest.mark.optimized]

MODEL = "HuggingFaceTB/SmolLM3-3B"
PLAIN = {"chat_template_kwargs": {"enable_thinking": False}}


@pytest.fixture(scope="module")
def llm():
    with LLM(MODEL, max_num_seqs=1, max_num_batched_tokens=64, max_model_len=1024, cpu_threads=1) as llm:
        yield llm


def test_weights_take_a_quarter_less(llm):
    memory = llm.memory()
    print(f"{memory.weight_bytes / memory.dense_weight_bytes:.2%} of BF16")
    assert memory.dense_weight_bytes == 2 * 3_075_098_624
    assert memory.weight_bytes <= 0.765 * memory.dense_weight_bytes


def test_thinking_is_returned_apart(llm):
    chat = [
        {"role": "system", "content": "Think in one short sentence. /think"},
        {"role": "user", "content": "What is 2 + 3? Answer with the number alone."},
    ]
    reply = llm.chat(chat, SamplingParams(max_tokens=400, temperature=0))
    print(reply.reasoning, reply.text, reply.usage, sep="\n")
    assert reply.reasoning and "5" in reply.text
    assert "think>" not in reply.reasoning + reply.text


def test_a_tool_call_round_trips(llm):
    parameters = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
    weather = {"name": "weather", "description": "Today's weather in a city.", "parameters": parameters}
    options = {"tools": [{"type": "function", "function": weather}], **PLAIN}
    chat, params = (
        [{"role": "user", "content": "What is the weather in Oslo?"}],
        SamplingParams(temperature=0, max_tokens=40),
    )
    reply = llm.chat(chat, params, **options)
    print(reply.message)
    (call,) = reply.tool_calls
    assert (call.name, json.loads(call.arguments)) == ("weather", {"city": "Oslo"})
    chat += [reply.message, {"role": "tool", "tool_call_id": call.id, "content": "Rain, 7 degrees"}]
    answer = llm.chat(chat, params, **options)
    print(answer.message)
    assert "7" in answer.text and not answer.tool_calls


def test_log_probabilities_are_as_close_to_float32_as_those_of_transformers(llm):
    def generate(*arguments):
        with llm:  # this is the last test, and the float32 reference needs the engine's memory
            return llm.generate(*arguments)

    found = errors(SimpleNamespace(generate=generate), MODEL, [prose("execmodel", 64, MODEL)], 48)
    for phase, (ours, theirs) in found.items():
        print(f"{phase}: mean error {ours:.4f}, and {theirs:.4f} for transformers in BF16")
        assert ours <= theirs, phase
