"""Faults at token boundaries that users of other engines have met, on SmolLM2-135M-Instruct."""

import pytest
import tokenizers

from infire_jax import LLM, InvalidRequest, SamplingParams
from infire_jax.checkpoint import locate
from infire_jax.text.detokenizer import Detokenizer
from infire_jax.text.tokenizer import Tokenizer
from tests.checkpoints import write_json

pytestmark = pytest.mark.slow

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
COUNTING, COMMA = "1, 2, 3, 4,", 28


def greedy(**params):
    return SamplingParams(temperature=0, **params)


@pytest.fixture(scope="module")
def folder():
    return locate(MODEL)


@pytest.fixture(scope="module")
def llm(folder):
    with LLM(folder, max_model_len=64, max_num_seqs=1, max_num_batched_tokens=16) as llm:
        yield llm


def test_a_stop_string_of_three_tokens_never_leaks(llm):
    assert llm.generate(COUNTING, greedy(max_tokens=12)).text.startswith(" 5, 6, 7,")
    for max_tokens, text, reason in ((20, " 5, 6", "stop"), (7, " 5, 6, ", "length")):
        params = greedy(max_tokens=max_tokens, stop=[", 7"])
        deltas = list(llm.stream(COUNTING, params))
        assert "".join(delta.text for delta in deltas) == llm.generate(COUNTING, params).text == text
        assert deltas[-1].finish_reason == reason


def test_an_emoji_of_three_tokens_arrives_whole(llm, folder):
    detokenizer = Detokenizer(Tokenizer(folder))
    assert [detokenizer.push(token) for token in (10813, 230, 131)] == ["", "", "🌶"]
    deltas = list(llm.stream("🌶" * 8, greedy(max_tokens=9)))
    ids = [token for delta in deltas for token in delta.token_ids]
    one_shot = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json")).decode(ids)
    assert "".join(delta.text for delta in deltas) == one_shot == "🌶" * 3


def test_any_id_of_a_published_list_ends_the_reply(folder, tmp_path):
    for file in folder.iterdir():
        if file.name != "generation_config.json":
            (tmp_path / file.name).symlink_to(file)
    write_json(tmp_path / "generation_config.json", {"eos_token_id": [0, 2, COMMA]})
    with LLM(tmp_path, max_model_len=64, max_num_seqs=1) as llm:
        stopped = llm.generate(COUNTING, greedy(max_tokens=20))
        assert (stopped.text, stopped.token_ids[-1], stopped.finish_reason) == (" 5", COMMA, "stop")
        assert len(llm.generate(COUNTING, greedy(max_tokens=20, ignore_eos=True)).token_ids) == 20


def test_a_prompt_that_fills_the_context_can_be_scored(llm):
    result = llm.generate([COMMA] * 64, SamplingParams(max_tokens=0, prompt_logprobs=1))
    assert (result.token_ids, len(result.prompt_logprobs)) == ([], 64)


def test_max_tokens_0_scores_and_unset_fills_the_context_and_minus_1_is_refused(llm):
    prompt = "Your answer: Yes"
    scored = llm.generate(prompt, SamplingParams(max_tokens=0, prompt_logprobs=1, logprobs=1))
    assert (scored.text, scored.token_ids, scored.logprobs, scored.finish_reason) == ("", [], [], "length")
    continued = llm.generate(scored.prompt_token_ids[:-1], greedy(max_tokens=1, logprobs=0, choices=[" Yes"]))
    assert scored.prompt_logprobs[0] is None and scored.prompt_logprobs[-1:] == continued.logprobs
    assert len(llm.generate([COMMA] * 60, greedy(ignore_eos=True)).token_ids) == 4
    with pytest.raises(InvalidRequest, match="max_tokens must be"):
        SamplingParams(max_tokens=-1)


@pytest.mark.parametrize(
    ("prompt", "params", "message"),
    [
        ("", {}, "the prompt is empty"),
        ([], {}, "the prompt is empty"),
        (COUNTING, {"stop_token_ids": [49152], "min_tokens": 1}, "49152 in stop_token_ids"),
        (COUNTING, {"logit_bias": {49152: 1}}, "49152 in logit_bias"),
        ([49152], {}, "49152 in the prompt"),
        ([-1], {}, "not -1"),
    ],
)
def test_an_empty_prompt_or_an_id_outside_the_vocabulary_is_refused(llm, prompt, params, message):
    with pytest.raises(InvalidRequest, match=message):
        llm.generate(prompt, SamplingParams(**params))
    assert llm.generate(COUNTING, greedy(max_tokens=2)).text == " 5"


@pytest.mark.transformers
def test_a_chat_gets_the_ids_that_transformers_gives(llm, folder):
    import transformers

    messages = [{"role": "user", "content": "What is the capital of France?"}]
    reference = transformers.AutoTokenizer.from_pretrained(folder)
    result = llm.chat(messages, greedy())
    ids = reference.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    assert result.prompt_token_ids == ids
    assert "Paris" in result.text
