"""Whatever a chat says reaches the model, or the chat is refused."""

import pytest

from infire_jax import InvalidRequest
from tests import chats
from tests.chats import INSTRUCTIONS, Frontend
from tests.tool_templates import TOOLS

SYSTEM, USER = {"role": "system", "content": "Be brief."}, {"role": "user", "content": "Time?"}
REPLY, RESULT = {"role": "assistant", "content": "Soon."}, {"role": "tool", "content": "Noon"}
CALLING = {"role": "assistant", "content": None, "tool_calls": [{"id": "a", "function": {"name": "now"}}]}
CALLS = '[{"name": "now", "arguments": {}}]'


def only(*roles, more=""):
    shown = "{{ m.role }}: {{ m.content }};"
    return f"{more}{{% for m in messages if m.role in {list(roles)} %}}{shown}{{% endfor %}}"


@pytest.fixture(scope="module")
def shown(tmp_path_factory):
    folder = chats.write_byte_level(tmp_path_factory.mktemp("writer"))
    return lambda template, *messages, **options: Frontend(folder, template).shown(messages, **options)


def test_a_system_message_that_goes_with_the_last_word_of_a_user_outlasts_a_call(shown):
    before = shown(INSTRUCTIONS, SYSTEM, USER, REPLY, USER)
    assert before == "<s>[INST] Time?[/INST] Soon.</s>[INST] Be brief.\n\nTime?[/INST]"
    after = shown(INSTRUCTIONS, SYSTEM, USER, REPLY, USER, CALLING, RESULT)
    assert after == f"{before}[TOOL_CALLS] {CALLS}</s> Noon</s>"


def test_the_text_beside_a_turn_s_calls_comes_before_them(shown):
    text = shown(INSTRUCTIONS, USER, CALLING, RESULT, CALLING | {"content": "Again."})
    assert text == f"<s>[INST] Time?[/INST][TOOL_CALLS] {CALLS}</s> Noon</s>Again.[TOOL_CALLS] {CALLS}</s>"


def test_a_tool_s_result_takes_the_role_that_the_template_knows(shown):
    """As Granite 3.0's needs."""
    template = only("user", "assistant", "tool_response", more="{# <|tool_call|> #}")
    expected = f"user: Time?;assistant: <|tool_call|>{CALLS};tool_response: Noon;"
    assert shown(template, USER, CALLING, RESULT) == expected


def test_system_messages_join_a_user_s_turn_where_the_template_has_no_such_role(shown):
    text = shown(only("user", "assistant"), SYSTEM, USER, REPLY, SYSTEM | {"role": "developer"})
    assert text == "user: Be brief.\n\nTime?;assistant: Soon.;user: Be brief.;"


@pytest.mark.parametrize(
    ("roles", "expected"), [(["system"], "system"), (["system", "developer"], "developer")]
)
def test_a_developer_is_the_system_unless_the_template_knows_both(shown, roles, expected):
    assert shown(only(*roles), SYSTEM | {"role": "developer"}) == f"{expected}: Be brief.;"


def test_parts_are_joined_for_a_template_that_reads_only_the_first(shown):
    parts = [{"type": "text", "text": text} for text in "ab"]
    assert shown("{{ messages[0].content[0].text }}", USER | {"content": parts}) == "a\nb"


@pytest.mark.parametrize(
    ("template", "messages", "options", "message"),
    [
        (only("user"), [USER, RESULT], {}, r"the text of message 1 \(role tool\)"),
        (only("user", "assistant"), [USER, CALLING], {}, "the tool_calls of message 1"),
        ("{{ messages[-1].content }}", [USER, REPLY, USER], {}, "the text of message 0"),
        (only("user", more="{{ tools[0] }}"), [USER], {"tools": TOOLS}, "tool 1"),
    ],
)
def test_what_a_template_would_leave_out_is_refused_by_name(shown, template, messages, options, message):
    with pytest.raises(InvalidRequest, match=f"leaves out {message}"):
        shown(template, *messages, **options)


@pytest.mark.parametrize("key", ["reasoning_content", "reasoning"])
@pytest.mark.parametrize("read", ["reasoning_content", "reasoning", "thinking"])
def test_earlier_thinking_reaches_the_template_by_any_name(shown, key, read):
    """https://github.com/vllm-project/vllm/pull/21655"""
    template = f"{{% for m in messages %}}{{{{ m.{read} }}}}{{{{ m.content }}}}{{% endfor %}}"
    assert (
        shown(template, {"role": "assistant", "content": "Done.", key: "Bin 2 is full."})
        == "Bin 2 is full.Done."
    )


def test_an_assistant_s_turn_can_be_continued(shown):
    """https://github.com/huggingface/text-generation-inference/pull/2733"""
    options = {"continue_final_message": True, "add_generation_prompt": False}
    assert shown(chats.turns(), USER, REPLY | {"content": "Step 1:"}, **options).endswith(
        "assistant\nStep 1:"
    )
