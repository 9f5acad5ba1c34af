"""The harmony format: thinking, answers and calls as channels."""

import json
import random

import numpy as np
import pytest

from infire_jax import InvalidRequest, SamplingParams
from infire_jax.text.channels import ChannelSplitter
from tests.checkpoints import add_tokens, edit_json, write_checkpoint
from tests.infire_jax.text.test_family_chats import after_a_call, allows
from tests.infire_jax.text.test_growth import bytes_of_a_late_push
from tests.infire_jax.text.test_thinking import USER, Model
from tests.tool_templates import CITY, TOOLS

TOKENS = ["<|start|>", "<|channel|>", "<|constrain|>", "<|message|>", "<|call|>", "<|return|>"]
# As gpt-oss's, it needs each function's description, and shows the text beside a call as thinking.
HARMONY = (
    "{% for tool in tools or [] %}{{ '// ' + tool.function.description }}"
    " {{ tool.function.name }}{% endfor %}"
    "{% for m in messages %}{% if m.tool_calls %}"
    "{% if m.content and m.thinking %}{{ raise_exception('not both') }}{% elif m.content or m.thinking %}"
    "<|start|>assistant<|channel|>analysis<|message|>{{ m.content or m.thinking }}<|end|>{% endif %}"
    "<|start|>assistant to=functions.{{ m.tool_calls[0].function.name }}<|channel|>commentary json<|message|>"
    "{{ m.tool_calls[0].function.arguments | tojson }}<|call|>{% else %}"
    "<|start|>{{ m.role }}{{ '<|channel|>final' if m.role == 'assistant' }}<|message|>{{ m.content }}<|end|>"
    "{% endif %}{% endfor %}{% if add_generation_prompt %}<|start|>assistant{% endif %}"
)
NEXT, FINAL = "<|end|><|start|>assistant", "<|channel|>final<|message|>"
THOUGHT = f"<|channel|>analysis<|message|>Hm é.{NEXT}"
CALL = f"<|channel|>commentary to=functions.weather <|constrain|>json<|message|>{CITY}"
CALLED = [json.loads(CITY)]
STRICT = [{"type": "function", "function": tool["function"] | {"strict": True}} for tool in TOOLS]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = write_checkpoint(tmp_path_factory.mktemp("harmony"), num_hidden_layers=0, eos_token_id=None)
    add_tokens(folder, special=TOKENS)
    edit_json(folder / "tokenizer_config.json", eos_token="<|return|>")  # `<|end|>` only ends a message
    return Model(folder, HARMONY)


@pytest.mark.parametrize(
    ("reply", "expected"),
    [
        (f"{THOUGHT}{FINAL} Hi", ("Hm é.", " Hi", [])),
        (f"{FINAL}Hi to=functions.now", ("", "Hi to=functions.now", [])),
        (f"{THOUGHT}{THOUGHT}{FINAL}Hi", ("Hm é.\n\nHm é.", "Hi", [])),
        (THOUGHT + CALL, ("Hm é.", "", CALLED)),
        (f" to=functions.weather<|channel|>commentary json<|message|>{CITY}", ("", "", CALLED)),
        (CALL.replace("commentary", "analysis"), ("", "", CALLED)),
        (f"<|channel|>commentary<|message|>I will look.{NEXT}{CALL}", ("", "I will look.", CALLED)),
        (CALL.replace("weather", "other"), ("", f"commentary to=functions.other json{CITY}", [])),
        (f"{THOUGHT}<|channel|>fin", ("Hm é.", "", [])),
        ("No header", ("", "No header", [])),
    ],
)
def test_a_reply_is_split_by_its_channels(model, reply, expected):
    assert model.read(reply, tools=TOOLS) == expected


def test_the_answer_is_streamed_and_the_thinking_is_counted(model):
    deltas = model.deltas(f"{THOUGHT}{FINAL}xyz")
    assert [delta.text for delta in deltas[-4:]] == ["x", "y", "z", ""]
    assert model.sample.reader.reasoning_tokens == len(model.spell(THOUGHT.partition("<|start|>")[0]))


def test_a_call_ends_the_reply(model):
    assert model.tokenizer.added_ids["<|call|>"] in model.job(USER).request.sampling.stop_ids


def test_a_continued_answer_has_no_header(model):
    begun = [*USER, {"role": "assistant", "content": "Step 1:"}]
    assert model.deltas("x", begun, continue_final_message=True)[0].text == "x"


def test_a_call_goes_back_into_the_chat_with_its_thinking_and_its_text(model):
    shown = model.shown(after_a_call("I will look.", reasoning_content="Hm."), tools=TOOLS)
    turn = shown.partition("<|start|>assistant")[2].partition("<|call|>")[0]
    assert model.read(turn, tools=TOOLS) == ("Hm.\n\nI will look.", "", CALLED)


YES, REQUIRED = {"params": SamplingParams(choices=["yes"])}, {"tools": TOOLS, "tool_choice": "required"}


@pytest.mark.parametrize(
    ("options", "allowed"),
    [
        (REQUIRED, [CALL]),
        ({"tools": STRICT}, [CALL, FINAL + "yes", FINAL + "no"]),
        (YES, [FINAL + "yes"]),
        (YES | {"tools": STRICT}, [CALL, FINAL + "yes"]),
    ],
    ids=["required", "strict", "constraint", "either"],
)
def test_a_grammar_holds_for_the_message_after_the_thinking(model, options, allowed):
    wrong = [CALL.replace("Köln", "Bonn"), FINAL + CALL, "yes", f"{FINAL}yes{NEXT}{CALL}", CALL + CALL]
    for reply in (CALL, FINAL + "yes", FINAL + "no", *wrong):
        for thought in ("", THOUGHT):
            assert allows(model, thought + reply, USER, **options) == (reply in allowed), reply


def test_whatever_the_grammar_allows_is_read_as_what_was_asked_for(model):
    chance, options, kinds = random.Random(0), YES | {"tools": STRICT}, set()
    request = model.job(USER, **options).request
    remote = model.validator.compile(request.grammar.source, request.sampling)
    liked = np.ones(model.validator.vocab_size)
    liked[list(model.tokenizer.added_ids.values())] = 40
    for _ in range(30):
        matcher, reply = request.grammar.start(), []
        while not matcher.complete:
            mask = np.unpackbits(np.frombuffer(matcher.allowed, np.uint8), bitorder="little")
            reply += chance.choices(range(len(liked)), (liked * mask[: len(liked)]).tolist())
            matcher.fork().advance(reply[-1:])
            matcher.advance(reply[-1:])
        (resumed := remote.start()).advance(reply)
        assert resumed.complete
        _, text, calls = model.read(reply, **options)
        assert (text, len(calls)) in (("yes", 0), ("", 1))
        kinds.add(text)
    assert kinds == {"yes", ""}


def test_damaged_replies_are_read_without_an_error(model):
    chance, whole = random.Random(0), model.spell(THOUGHT + CALL)
    scraps = [*model.spell("".join(TOKENS[:4]) + NEXT + " to=é"), 0xFF]
    for _ in range(100):
        reply = [chance.choice(scraps) if chance.random() < 0.05 else token for token in whole]
        thought, text, calls = model.read(reply[: chance.randint(1, 2 * len(reply))], tools=TOOLS)
        assert b"<|" not in (thought + text).encode() and len(calls) <= 1


def test_a_long_header_is_not_copied_for_each_token(model):
    assert bytes_of_a_late_push(ChannelSplitter(model.tokenizer), " to=", "word " * 20) < 20_000


def test_tools_are_refused_where_the_tokenizer_has_no_channels(folder):
    with pytest.raises(InvalidRequest, match="lacks that format's special tokens"):
        Model(folder, HARMONY).job(USER, tools=TOOLS)
