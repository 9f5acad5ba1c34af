import dataclasses

import pytest

from infire_jax import CheckpointError, InvalidRequest, SamplingParams
from infire_jax.contracts.engine import Sampling
from infire_jax.frontend.model_defaults import read_model_defaults
from infire_jax.frontend.prompts import read_chat
from infire_jax.frontend.validator import Validator
from infire_jax.text.tokenizer import Tokenizer
from tests.checkpoints import EOS_ID, edit_json, write_checkpoint


@pytest.fixture
def publishing(tmp_path):
    """The validator of a model with 16 tokens of context, and the given generation_config.json."""
    folder = write_checkpoint(tmp_path, num_hidden_layers=0)

    def build(config=None, **generation_config):
        edit_json(folder / "config.json", **config or {})
        edit_json(folder / "generation_config.json", **generation_config)
        return Validator(Tokenizer(folder), read_model_defaults(folder), vocab_size=320, max_model_len=16)

    return build


def sampling(validator, prompt=(1, 2), **params):
    return validator.validate(prompt, SamplingParams(**params)).request.sampling


def test_unset_takes_the_model_s_value_and_zero_does_not(publishing):
    validator = publishing(temperature=0.6, top_k=20, top_p=0.9, repetition_penalty=1.1, max_new_tokens=5)
    published = Sampling(
        5, 0, temperature=0.6, top_k=20, top_p=0.9, repetition_penalty=1.1, stop_ids=frozenset({EOS_ID})
    )
    assert sampling(validator, seed=0) == published
    zeros = {"temperature": 0, "top_k": 0, "max_tokens": 0}
    assert sampling(validator, seed=0, **zeros) == dataclasses.replace(published, **zeros)


def test_a_model_that_says_not_to_sample_is_greedy_unless_asked(publishing):
    validator = publishing(do_sample=False, temperature=0.7)
    assert (sampling(validator).temperature, sampling(validator, temperature=2).temperature) == (0, 2)


def test_every_published_stop_id_counts_unless_ignored(publishing):
    validator = publishing(
        {"eos_token_id": 7, "text_config": {"eos_token_id": [8]}}, eos_token_id=[0, 28, -1]
    )
    assert sampling(validator, stop_token_ids=[9]).stop_ids == {0, 7, 8, 9, 28, EOS_ID}
    assert sampling(validator, stop_token_ids=[9], ignore_eos=True).stop_ids == {9}


@pytest.mark.parametrize("setting", [{"top_p": 7}, {"eos_token_id": "</s>"}])
def test_a_bad_published_value_is_the_checkpoint_s_fault(publishing, setting):
    with pytest.raises(CheckpointError, match=next(iter(setting))):
        publishing(**setting)


def test_a_published_setting_that_is_not_applied_is_reported(publishing, caplog):
    publishing(num_beams=1, no_repeat_ngram_size=3)
    assert ["no_repeat_ngram_size" in message for message in caplog.messages] == [True]


def test_the_default_length_is_1024_or_what_fits(publishing):
    small = publishing()
    large = dataclasses.replace(small, max_model_len=4096)
    assert sampling(small).max_tokens == 14
    assert sampling(large).max_tokens == 1024
    assert sampling(large, min_tokens=2000).max_tokens == 2000


def test_a_request_may_fill_the_context_exactly(publishing):
    assert sampling(publishing(), max_tokens=14).max_tokens == 14
    assert sampling(publishing(), (1,) * 16, max_tokens=0).max_tokens == 0


def test_each_unseeded_request_gets_its_own_seed(publishing):
    validator = publishing()
    assert len({sampling(validator).seed for _ in range(20)}) == 20


@pytest.mark.parametrize(
    ("prompt", "params", "message"),
    [
        ("", {}, "the prompt is empty"),
        ((), {}, "the prompt is empty"),
        ((1,) * 17, {"max_tokens": 0}, "it has 17 tokens, and max_model_len is 16"),
        ("x" * 10**6, {}, "it has 1000000 characters"),
        (read_chat([{"role": "user", "content": "x" * 10**6}]), {}, "it has 1000000 characters"),
        ((1,) * 16, {}, "no room for a reply"),
        ((1, 2), {"max_tokens": 15}, "max_tokens is 15, .* room for 14"),
        ((1, 2), {"min_tokens": 15}, "min_tokens is 15, .* room for 14"),
        ((1, 320), {}, "token id 320 in the prompt"),
        ((1,), {"stop_token_ids": [320], "min_tokens": 1}, "token id 320 in stop_token_ids"),
        ((1,), {"logit_bias": {320: 1}}, "token id 320 in logit_bias"),
        ((1,), {"stop_token_ids": set(range(320)) - {EOS_ID}, "min_tokens": 1}, "min_tokens cannot be met"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_request_that_cannot_be_served_is_refused(publishing, prompt, params, message):
    with pytest.raises(InvalidRequest, match=message) as refusal:
        sampling(publishing(), prompt, **params)
    assert refusal.value.param in {*params, "prompt", "messages", "max_tokens"}


def test_a_text_far_too_long_is_refused_before_all_of_it_is_tokenized(publishing):
    """Its length alone proves nothing: the longest token has nine characters."""
    validator, text = dataclasses.replace(publishing(), max_model_len=20_000), "x" * 170_000
    for prompt in (text, read_chat([{"role": "user", "content": text}])):
        with pytest.raises(InvalidRequest, match=r"it has 1700\d\d characters"):
            sampling(validator, prompt)
    assert sampling(validator, "<|begin|>" * 19_999).max_tokens == 1


@pytest.mark.parametrize("request_id", ["x" * 129, "two\nlines"])
def test_a_request_id_must_be_fit_for_a_log(publishing, request_id):
    with pytest.raises(InvalidRequest, match="request_id"):
        publishing().validate("x", SamplingParams(), request_id)
