"""`/v1/completions`, through OpenAI's own client."""

import collections
import functools
import json
import random
import re

import openai
import pytest

from infire_jax import SamplingParams
from tests.checkpoints import BOS_ID, TURN_ID
from tests.entry_points import CONTEXT

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # as the client calls completions

PAST_EOS = {"ignore_eos": True}


@pytest.fixture
def complete(client, model):
    return functools.partial(client.completions.create, model=model)


def joined(chunks):
    """A stream's choices, as a whole response would have them."""
    choices = collections.defaultdict(lambda: {"text": "", "logprobs": collections.defaultdict(list)})
    for piece in (piece for chunk in chunks for piece in chunk.choices):
        choice = choices[piece.index]
        assert choice.get("finish_reason") is None
        choice.update(index=piece.index, text=choice["text"] + piece.text, finish_reason=piece.finish_reason)
        for name, items in piece.logprobs:
            choice["logprobs"][name] += items
    return [choices[index] for index in sorted(choices)]


def test_every_sampling_field_means_what_it_does_offline(complete, served_llm, model):
    theirs = {"max_tokens": 12, "temperature": 0.9, "top_p": 0.95, "seed": 5, "n": 2, "stop": ["zz"]}
    theirs |= {"presence_penalty": 0.5, "frequency_penalty": 0.5, "logit_bias": {65: 3.0}}
    extra = {"top_k": 40, "min_p": 0.01, "repetition_penalty": 1.2, "min_tokens": 3, "stop_token_ids": [66]}
    expected = served_llm.generate("Once upon", SamplingParams(**theirs, **extra, **PAST_EOS))
    reply = complete(prompt="Once upon", **theirs, extra_body=extra | PAST_EOS | {"return_token_ids": True})
    openai.types.Completion.model_validate(reply.to_dict())
    assert (reply.object, reply.model) == ("text_completion", model)
    assert [(each.index, each.text, each.token_ids, each.finish_reason) for each in reply.choices] == [
        (each.index, each.text, each.token_ids, each.finish_reason) for each in expected.outputs
    ]
    tokens = expected.usage.prompt_tokens, expected.usage.completion_tokens
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == tokens
    assert reply.usage.total_tokens == sum(tokens)


@pytest.mark.parametrize("prompts", [["one", "and the second", "3"], [[5, 6], [7], [8, 9, 10]]])
def test_the_choices_of_a_list_go_by_prompt_and_then_by_sample(complete, served_llm, prompts):
    sampling = {"max_tokens": 6, "seed": 1, "n": 2}
    expected = served_llm.generate(prompts, SamplingParams(**sampling))
    reply = complete(prompt=prompts, **sampling)
    texts = [output.text for result in expected for output in result.outputs]
    assert [(choice.index, choice.text) for choice in reply.choices] == list(enumerate(texts))
    assert reply.usage.prompt_tokens == sum(len(result.prompt_token_ids) for result in expected)


@pytest.mark.parametrize("seed", range(8))
def test_a_streams_deltas_join_to_exactly_the_whole_reply(complete, seed):
    chance = random.Random(seed)
    leads = dict.fromkeys((195, 208, 215, 228, 226, 240, 128, 133, 159, 168), 4)
    ask = {"prompt": ["שלום", "你好 🌶"], "seed": seed, "n": 2, "max_tokens": 24, "logit_bias": leads}
    ask |= {"logprobs": seed % 3, "echo": seed % 2 == 0, "extra_body": PAST_EOS}
    text = complete(**ask).choices[0].text
    start = chance.randrange(8, len(text) - 3)
    ask["stop"] = [text[start : start + 3], text[6:8] + "never"]
    whole = complete(**ask)
    *chunks, last = complete(**ask, stream=True, stream_options={"include_usage": True})
    assert whole.choices[0].finish_reason == "stop"
    assert joined(chunks) == [choice.to_dict() for choice in whole.choices]
    assert (last.choices, last.usage.total_tokens) == ([], whole.usage.total_tokens)
    assert {(chunk.id, chunk.usage) for chunk in chunks} == {(last.id, None)}


def test_usage_comes_only_on_request_and_can_run_with_the_stream(complete):
    ask = {"prompt": [1, 2], "max_tokens": 3, "stream": True, "extra_body": PAST_EOS}
    assert [chunk.usage for chunk in complete(**ask)] == [None] * 3
    running = complete(**ask, stream_options={"include_usage": True, "continuous_usage_stats": True})
    assert [chunk.usage.total_tokens for chunk in running] == [3, 4, 5, 5]


def test_logprobs_name_each_token_and_place_it_in_the_text(complete, served_llm, reference_tokenizer):
    prompt, sampling = "the é<|turn|> 🌶 of", {"max_tokens": 40, "seed": 2, "logprobs": 2}
    expected = served_llm.generate(prompt, SamplingParams(**sampling, **PAST_EOS, prompt_logprobs=2))
    (choice,) = complete(prompt=prompt, echo=True, **sampling, extra_body=PAST_EOS).choices
    scores, ids = choice.logprobs, expected.prompt_token_ids + expected.token_ids
    assert choice.text == prompt + expected.text
    assert scores.token_logprobs == expected.prompt_logprobs + expected.logprobs
    assert (scores.tokens[0], scores.top_logprobs[0]) == ("<|begin|>", None)
    encoding = reference_tokenizer.encode(prompt)
    assert scores.text_offset[: len(encoding.ids)] == [start for start, _ in encoding.offsets]
    assert "bytes:\\xf0\\x9f" in scores.tokens
    for token_id, token, offset in zip(ids, scores.tokens, scores.text_offset, strict=True):
        if (spelled := reference_tokenizer.decode([token_id])) and "\ufffd" not in spelled:
            assert token == spelled == choice.text[offset : offset + len(token)]
    tops = expected.prompt_top_logprobs + expected.top_logprobs
    for place in range(1, len(ids)):  # the likeliest two, and the token itself
        with_own = tops[place] | {ids[place]: scores.token_logprobs[place]}
        assert list(scores.top_logprobs[place].values()) == list(with_own.values())
        assert scores.top_logprobs[place][scores.tokens[place]] == scores.token_logprobs[place]


def test_token_ids_are_echoed_as_text_and_prompt_logprobs_have_vllms_shape(complete, served_llm):
    ids = [BOS_ID, *"né".encode(), TURN_ID, 33]
    expected = served_llm.generate(ids, SamplingParams(max_tokens=0, prompt_logprobs=3))
    extra = {"prompt_logprobs": 3, "return_tokens_as_token_ids": True}
    (choice,) = complete(prompt=ids, echo=True, max_tokens=0, logprobs=0, extra_body=extra).choices
    assert (choice.text, choice.logprobs.text_offset) == ("né!", [0, 0, 1, 1, 2, 2])
    assert choice.logprobs.top_logprobs[-1] == {"token_id:33": expected.prompt_logprobs[-1]}
    first, *_, last = choice.prompt_logprobs
    assert (first, last["33"]["logprob"]) == (None, expected.prompt_logprobs[-1])
    ranked = sorted((each["rank"], int(name)) for name, each in last.items() if each["rank"])
    assert ranked == list(enumerate(expected.prompt_top_logprobs[-1], 1))


def test_max_tokens_zero_scores_a_prompt_up_to_the_whole_context(complete, served_llm):
    """https://github.com/vllm-project/vllm/issues/6521"""
    scoring = {"max_tokens": 0, "echo": True, "logprobs": 1}
    expected = served_llm.generate("Your answer: Yes", SamplingParams(max_tokens=0, prompt_logprobs=1))
    reply = complete(prompt="Your answer: Yes", **scoring)
    (choice,) = reply.choices
    assert (choice.text, choice.finish_reason) == ("Your answer: Yes", "length")
    assert (choice.logprobs.token_logprobs, reply.usage.completion_tokens) == (expected.prompt_logprobs, 0)
    assert joined(complete(prompt="Your answer: Yes", **scoring, stream=True)) == [choice.to_dict()]
    full = complete(prompt=[7] * CONTEXT, **scoring).choices[0].logprobs.token_logprobs
    assert len(full) == CONTEXT and all(logprob < 0 for logprob in full[1:])
    with pytest.raises(openai.BadRequestError, match=r"max_tokens must be .* not -1"):
        complete(prompt="x", max_tokens=-1)


def test_a_completion_has_16_tokens_unless_it_says_otherwise(complete):
    def length(prompt="x", **fields):
        return complete(prompt=prompt, extra_body=PAST_EOS | fields).usage.completion_tokens

    assert length() == 16
    assert length(min_tokens=20) == length(max_completion_tokens=20) == 20
    assert length([7] * (CONTEXT - 3)) == 3
    assert length([7] * (CONTEXT - 30), max_tokens=None) == 30


@pytest.mark.parametrize(
    ("fields", "param", "message"),
    [
        # https://github.com/vllm-project/vllm/issues/7632
        ({"prompt": ""}, "prompt", "the prompt is empty"),
        ({"prompt": []}, "prompt", "the prompt is empty"),
        ({"prompt": [[]]}, "prompt", "the prompt is empty"),
        ({"prompt": ["fine", ""]}, "prompt", "prompt 1: the prompt is empty"),
        # https://github.com/vllm-project/vllm/issues/54195
        ({"stop_token_ids": [320], "min_tokens": 1}, "stop_token_ids", "token id 320"),
        ({"prompt": [320]}, "prompt", "token id 320"),
        ({"prompt": [-1]}, "prompt", "not -1"),
        ({"logit_bias": {"320": 1}}, "logit_bias", "token id 320"),
        ({"logit_bias": {"-1": 1}}, "logit_bias", "-1"),
    ],
)
@pytest.mark.parametrize("stream", [False, True])
def test_an_empty_prompt_or_an_id_outside_the_vocabulary_is_refused(complete, fields, param, message, stream):
    with pytest.raises(openai.BadRequestError, match=message) as refusal:
        complete(prompt="x", stream=stream, extra_body=fields)
    assert refusal.value.param == param
    assert complete(prompt="x", max_tokens=1).usage.completion_tokens == 1


@pytest.mark.parametrize(
    ("fields", "pattern"),
    [
        ({"guided_choice": ["yes", "no"]}, "yes|no"),
        ({"structured_outputs": {"regex": "[0-9]{3}"}}, "[0-9]{3}"),
        ({"guided_json": json.dumps({"type": "boolean"})}, "true|false"),
    ],
)
def test_vllms_fields_give_the_reply_a_structure(complete, fields, pattern):
    (choice,) = complete(prompt="x", seed=0, extra_body=fields).choices
    assert re.fullmatch(pattern, choice.text) and choice.finish_reason == "stop"
