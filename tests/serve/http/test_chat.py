"""`/v1/chat/completions`, through OpenAI's own client."""

import functools
import json
import shutil
from typing import Literal

import jsonschema
import openai
import pydantic
import pytest

from infire_jax import SamplingParams
from tests.checkpoints import BOS_ID
from tests.entry_points import local_server, with_text_of
from tests.tool_templates import CITIES, TOOLS, with_tools

TURN = [{"role": "user", "content": "Hello"}]


@pytest.fixture
def chat(client, model):
    return functools.partial(client.chat.completions.create, model=model)


def streamed(client, **ask):
    """What the client itself makes of the chunks, each of which must be of its type."""
    with client.chat.completions.stream(**ask, stream_options={"include_usage": True}) as events:
        for event in events:
            if event.type == "chunk":
                openai.types.chat.ChatCompletionChunk.model_validate(event.chunk.to_dict())
        return events.current_completion_snapshot


def test_a_chat_has_one_bos_and_the_same_ids_through_every_door(
    chat, served_llm, served_client, reference_tokenizer
):
    """https://github.com/vllm-project/vllm/issues/16853"""
    text = "<|begin|><|turn|>user\nHello<|end|><|turn|>assistant\n"
    expected = reference_tokenizer.encode(text, add_special_tokens=False).ids
    assert expected.count(BOS_ID) == 1 and reference_tokenizer.encode(text).ids.count(BOS_ID) == 2
    for door in (served_llm, served_client):
        assert door.chat(TURN, SamplingParams(max_tokens=1)).prompt_token_ids == expected
    ask = {"messages": TURN, "max_tokens": 1, "extra_body": {"return_token_ids": True}}
    assert chat(**ask).prompt_token_ids == next(iter(chat(**ask, stream=True))).prompt_token_ids == expected


def test_a_reply_and_its_logprobs_are_those_of_the_model_offline(chat, served_llm):
    plain = [{"role": "system", "content": "Be brief"}, {"role": "user", "content": "one\ntwo"}]
    expected = served_llm.chat(plain, SamplingParams(max_tokens=30, seed=3, n=2, logprobs=2))
    parts = [{"type": "text", "text": text} for text in ("one", "two")]
    messages = [{"role": "developer", "content": "Be brief"}, {"role": "user", "content": parts}]
    reply = chat(messages=messages, max_completion_tokens=30, seed=3, n=2, logprobs=True, top_logprobs=2)
    openai.types.chat.ChatCompletion.model_validate(reply.to_dict())
    for choice, output in zip(reply.choices, expected.outputs, strict=True):
        assert (choice.message.content, choice.finish_reason) == (output.text, output.finish_reason)
        tokens = choice.logprobs.content
        assert [token.logprob for token in tokens] == output.logprobs
        assert [[other.logprob for other in token.top_logprobs] for token in tokens] == [
            list(top.values()) for top in output.top_logprobs
        ]
        assert b"".join(bytes(token.bytes) for token in tokens).decode(errors="replace") == output.text


def test_a_stream_adds_up_to_the_whole_reply(client, chat, model):
    ask = {"messages": TURN, "max_tokens": 30, "seed": 8, "n": 2, "logprobs": True, "top_logprobs": 1}
    ask["stop"] = chat(**ask).choices[1].message.content[9:12]
    whole, summed = chat(**ask), streamed(client, model=model, **ask)
    assert whole.choices[1].finish_reason == "stop"
    assert summed.usage.total_tokens == whole.usage.total_tokens
    for got, choice in zip(summed.choices, whole.choices, strict=True):
        assert (got.message.role, got.message.content) == ("assistant", choice.message.content)
        assert (got.finish_reason, got.logprobs) == (choice.finish_reason, choice.logprobs)


def test_the_client_parses_a_reply_into_its_class(client, model):
    class Verdict(pydantic.BaseModel):
        good: bool
        colour: Literal["red", "grün"]

    reply = client.chat.completions.parse(model=model, messages=TURN, response_format=Verdict, seed=0)
    assert isinstance(reply.choices[0].message.parsed, Verdict)


@pytest.mark.parametrize(
    ("fields", "param", "message"),
    [
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "messages", "image_url"),
        ({"messages": [{"role": "user", "content": "x" * 9000}]}, "messages", "too long"),
        ({"max_completion_tokens": 9000}, "max_completion_tokens", "leave room for"),
        ({"guided_regex": "("}, "guided_regex", "regex"),
        ({"tools": TOOLS}, "tools", "template"),
    ],
)
def test_a_refusal_names_the_field(chat, fields, param, message):
    with pytest.raises(openai.BadRequestError, match=message) as refusal:
        chat(messages=TURN, extra_body=fields)
    assert refusal.value.param == param


@pytest.mark.parametrize("text", ["नमस्ते दुनिया, फिर", "שלם\u2028ถนน\x85!", "👩‍🔬 你好\n\ndata: [DONE]"])
def test_deltas_join_to_the_text_before_a_stop_in_any_script(client, chat, model, text):
    for stop, expected in [(text[-3:], text[:-3]), (text[-3:] + "?", text), (text[2], text[:2])]:
        ask = {"messages": TURN, "stop": stop, "extra_body": {"guided_choice": [text]}}
        for reply in (chat(**ask), streamed(client, model=model, **ask)):
            assert reply.choices[0].message.content == expected


@pytest.fixture
def with_tool_template(served_llm, served_model, tmp_path):
    """An `LLM` and a client, both of the shared engine."""
    llm = with_text_of(served_llm, with_tools(shutil.copytree(served_model, tmp_path / "model"), "qwen"))
    with local_server() as server, openai.OpenAI(base_url=f"{server.url}/v1", api_key="none") as client:
        server.serve(llm._text_engine)
        yield llm, client


def test_a_tool_is_called_and_its_result_goes_back(with_tool_template, model):
    llm, client = with_tool_template
    ask = {"model": model, "messages": TURN, "tools": TOOLS, "seed": 0}
    forced = ask | {"tool_choice": {"type": "function", "function": {"name": "weather"}}}
    reply, summed = client.chat.completions.create(**forced), streamed(client, **forced)
    openai.types.chat.ChatCompletion.model_validate(reply.to_dict())
    (choice,), (got,) = reply.choices, summed.choices
    (call,), (got_call,) = choice.message.tool_calls, got.message.tool_calls
    assert choice.finish_reason == got.finish_reason == "tool_calls" and choice.message.content is None
    assert (got_call.function.name, got_call.function.arguments) == ("weather", call.function.arguments)
    jsonschema.validate(json.loads(call.function.arguments), CITIES)

    result = {"role": "tool", "tool_call_id": call.id, "content": "rain"}
    turn = {"role": "assistant", "content": "", "tool_calls": [call.to_dict()]}
    expected = llm.chat(
        [*TURN, turn, result], SamplingParams(max_tokens=4, seed=0), tools=TOOLS, tool_choice="none"
    )
    ask |= {"messages": [*TURN, choice.message, result], "tool_choice": "none", "max_tokens": 4}
    assert client.chat.completions.create(**ask).choices[0].message.content == expected.text
