"""Two turns with thinking and a call, on templates with the habits of SmolLM3's and of Gemma 4's."""

import pytest

from tests.checkpoints import add_tokens
from tests.infire_jax.text.test_thinking import USER, Model
from tests.tool_templates import BRACED, BRACED_CITY, CITY, GEMMA_CALL, NAME, QUOTE, TOOLS, WEATHER

# It shows no calls and no earlier thinking, and a result is a user's turn.
SMOLLM3 = (
    "{% if TOOLS %}{% for tool in TOOLS %}{{ tool | string }}{% endfor %} Call within <tool_call>.{% endif %}"
    "{% for m in messages %}<|turn|>{{ 'user' if m.role == 'tool' else m.role }}\n"
    "{{ m.content if m.content is string else '' }}<|end|>{% endfor %}"
    "<|turn|>assistant\n{% if enable_thinking is false %}<think>\n\n</think>\n{% endif %}"
)
# Results stay within the model's turn and name their function. The turn's text follows them, and ends it.
GEMMA = BRACED + (
    "{{ tools | tojson if tools }}{% for m in messages if m.role != 'tool' %}<|turn|>{{ m.role }}\n"
    "{% if m.reasoning_content %}<|channel>thought\n{{ m.reasoning_content }}\n<channel|>{% endif %}"
    f"{{% for call in m.tool_calls %}}{GEMMA_CALL}{{% endfor %}}"
    "{% for call in m.tool_calls %}{% for result in messages if result.tool_call_id == call.id %}"
    f"({NAME}={{{{ result.content }}}}){{% endfor %}}{{% endfor %}}"
    "{% if m.content %}{{ m.content }}<|end|>{% endif %}{% endfor %}"
    "{% if messages[-1].role != 'tool' %}<|turn|>assistant\n"
    "{% elif enable_thinking %}<|channel>thought\n{% endif %}"
)


def after_a_call(text=None, call_id="a", **more):
    call = {"id": call_id, "function": {"name": "weather", "arguments": CITY}}
    result = {"role": "tool", "tool_call_id": call_id, "content": "Rain"}
    return [*USER, {"role": "assistant", "content": text, "tool_calls": [call], **more}, result]


def allows(model, reply, *arguments, **options):
    """Whether each token of the reply is in the mask before it, and then the end."""
    matcher = model.job(*arguments, **options).request.grammar.start()
    for token in [*model.spell(reply), end := model.tokenizer.eos_id]:
        if not matcher.allowed[token // 8] >> token % 8 & 1:
            return False
        matcher.advance([token] if token != end else [])
    return True


@pytest.mark.parametrize("variable", ["tools", "xml_tools"])
def test_smollm3_thinks_calls_and_sees_its_call_again(folder, variable):
    add_tokens(folder, plain=["<think>", "</think>", "<tool_call>", "</tool_call>"])
    model = Model(folder, SMOLLM3.replace("TOOLS", variable))
    call = f"<tool_call>\n{WEATHER}\n</tool_call>"
    reply = f"<think>\nHm.\n</think>\n{call}"
    assert model.shown(USER, tools=TOOLS).startswith(f"{TOOLS[0]}{TOOLS[1]} Call within")
    assert model.read(reply, tools=TOOLS) == ("Hm.", "", [{"city": "Köln"}])
    assert allows(model, reply, USER, tools=TOOLS, tool_choice="required")
    assert not allows(model, reply.replace("Köln", "Bonn"), USER, tools=TOOLS, tool_choice="required")
    assert f"assistant\n{call}<|end|><|turn|>user\nRain" in model.shown(after_a_call(), tools=TOOLS)


@pytest.fixture
def gemma(folder):
    add_tokens(folder, special=["<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>", QUOTE])
    return Model(folder, GEMMA)


CALL = f"<|tool_call>call:weather{BRACED_CITY}<tool_call|>"


def test_gemma_4_thinks_in_a_channel_before_a_call_and_after_its_result(gemma):
    reply, options = f"<|channel>thought\nHm.\n<channel|>{CALL}", {"tools": TOOLS, "tool_choice": "required"}
    assert gemma.read(reply, **options) == ("Hm.", "", [{"city": "Köln"}])
    assert allows(gemma, reply, USER, **options) and allows(gemma, CALL, USER, **options)
    assert not allows(gemma, reply.replace(CALL, "Hi"), USER, **options)
    chat = after_a_call(reasoning_content="Hm.")
    options = {"tools": TOOLS, "chat_template_kwargs": {"enable_thinking": True}}
    assert gemma.shown(chat, **options).endswith(f"{reply}(weather=Rain)<|channel>thought\n")
    assert gemma.read("So.<channel|>It rains.", chat, **options) == ("So.", "It rains.", [])


def test_gemma_4_s_text_beside_a_call_does_not_end_its_turn(gemma):
    shown = gemma.shown([*after_a_call("One."), *after_a_call("Two.", "b")], tools=TOOLS)
    assert f"One.{CALL}(weather=Rain)" in shown and shown.endswith(f"Two.{CALL}(weather=Rain)")


def test_a_string_cannot_end_gemma_4_s_quotes(gemma):
    chat = after_a_call()
    chat[1]["tool_calls"][0]["function"]["arguments"] = {"city": f"a{QUOTE}b"}
    assert gemma.ids(chat).count(gemma.tokenizer.added_ids[QUOTE]) == 2
