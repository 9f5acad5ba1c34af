import json

import pytest

from infire_jax.errors import ConfigError, InvalidRequest
from infire_jax.text.chat_template import ChatTemplate, read_template_file
from infire_jax.text.tokenizer import Tokenizer
from tests.checkpoints import BOS_ID, edit_json, write_json

MESSAGES = [
    {"role": "system", "content": " Be <brief> & 'kind'. "},
    {"role": "user", "content": "Olá {{ 7 * 7 }} 🌶\n"},
    {"role": "assistant", "content": "<think>hm</think>Hi"},
    {"role": "user", "content": "And the rest?"},
]
# Uses each thing by which transformers' environment differs from Jinja's default one.
TEMPLATE = """\
{{- bos_token }}{{ image_token }}{{ pad_token is defined }} {{ strftime_now("%%") }}
{% set state = namespace(turns=0) %}
{% if tools is not none or documents is not none %}{{ raise_exception("unexpected") }}{% endif %}
{% for message in messages %}
    {% if message.role == "system" %}
        {{ message | tojson(indent=1) }}{{ dict(b=1, a="é") | tojson }}
        {% continue %}
    {% endif %}
    {% set state.turns = state.turns + 1 %}
    <|turn|>{{ message["role"] }}{{ message.tool_calls is defined }}
    {% generation %}
    {{ message.content.split("</think>")[-1] | trim }}{{ eos_token }}
    {% endgeneration %}
{% endfor %}
{% if add_generation_prompt %}{{ state.turns }}<|turn|>{% endif %}
"""


def publish_in_config(folder):
    edit_json(folder / "tokenizer_config.json", chat_template=TEMPLATE)


def publish_in_list(folder):
    named = [{"name": "tool_use", "template": "other"}, {"name": "default", "template": TEMPLATE}]
    edit_json(folder / "tokenizer_config.json", chat_template=named)


def publish_in_own_file(folder):
    (folder / "chat_template.jinja").write_bytes(TEMPLATE.replace("\n", "\r\n").encode())


def publish_with_older_tokens(folder):
    publish_in_config(folder)
    write_json(folder / "special_tokens_map.json", {"eos_token": {"content": "<|turn|>"}})


def publish_with_token_objects(folder):
    bos = {"__type": "AddedToken", "content": "<|begin|>", "lstrip": False}
    edit_json(
        folder / "tokenizer_config.json", bos_token=bos, extra_special_tokens={"image_token": "<|end|>"}
    )
    publish_in_config(folder)


@pytest.mark.transformers
@pytest.mark.parametrize(
    "publish",
    [
        publish_in_config,
        publish_in_list,
        publish_in_own_file,
        publish_with_older_tokens,
        publish_with_token_objects,
    ],
)
def test_a_chat_gets_the_text_and_ids_that_transformers_gives(folder, publish):
    import transformers

    publish(folder)
    reference, tokenizer = transformers.AutoTokenizer.from_pretrained(folder), Tokenizer(folder)
    text = reference.apply_chat_template(MESSAGES, add_generation_prompt=True, tokenize=False)
    assert tokenizer.chat_template.render(MESSAGES) == text
    ids = reference.apply_chat_template(MESSAGES, add_generation_prompt=True)["input_ids"]
    assert tokenizer.encode_chat(MESSAGES) == ids


def test_the_template_of_a_multimodal_processor_is_found(folder):
    edit_json(folder / "tokenizer_config.json", remove=("chat_template",))
    write_json(folder / "chat_template.json", {"chat_template": "{{ messages | length }} turns"})
    assert Tokenizer(folder).chat_template.render(MESSAGES) == "4 turns"


@pytest.mark.parametrize(("template", "message"), [(None, "no chat template"), ("{% if", "template failed")])
def test_a_model_with_no_usable_template_still_takes_plain_prompts(folder, template, message):
    edit_json(folder / "tokenizer_config.json", chat_template=template)
    tokenizer = Tokenizer(folder)
    assert tokenizer.encode("X") == [BOS_ID, ord("X")]
    with pytest.raises(InvalidRequest, match=message):
        tokenizer.encode_chat(MESSAGES)


def test_a_template_s_own_refusal_reaches_the_caller():
    with pytest.raises(InvalidRequest, match="refuses these messages: roles must alternate"):
        ChatTemplate("{{ raise_exception('roles must alternate') }}", {}).render(MESSAGES)


@pytest.mark.parametrize(
    "template",
    [
        "{{ messages.__class__.__name__ }}",
        "{{ messages.clear() }}",
        "{{ namespace(__html__=strftime_now) }}",
        "{{ namespace({'_a': 1}) }}",
        "{% set state = namespace() %}{% set state.__class__ = 1 %}",
    ],
)
def test_a_template_can_neither_reach_python_nor_change_its_input(template):
    with pytest.raises(InvalidRequest, match="unsafe"):
        ChatTemplate(template, {}).render(MESSAGES)


@pytest.mark.parametrize(
    "template", ["{{ dict.update(tools[0], a=2) }}", "{{ dict.mro() }}", "{{ dict[int].pop }}"]
)
def test_dict_is_no_way_to_the_type_s_methods(template):
    tools = [{"a": 1}]
    with pytest.raises(InvalidRequest, match="template failed"):
        ChatTemplate(template, {}).render(MESSAGES, tools=tools)
    assert tools == [{"a": 1}]


def test_dict_and_namespace_still_build_values():
    source = (
        "{{ dict([('a', 1)], self=2) }} {{ dict.fromkeys('b', 3) }} {{ namespace({'c': 4}, self=5).self }}"
    )
    assert ChatTemplate(source, {}).render(MESSAGES) == "{'a': 1, 'self': 2} {'b': 3} 5"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_template_file_may_be_saved_by_any_editor_or_be_json(tmp_path, encoding):
    (tmp_path / "a.jinja").write_bytes(TEMPLATE.replace("\n", "\r\n").encode(encoding))
    (tmp_path / "a.json").write_bytes(json.dumps({"chat_template": TEMPLATE}).encode(encoding))
    assert read_template_file(tmp_path / "a.jinja") == read_template_file(tmp_path / "a.json") == TEMPLATE


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        ("missing/a.jinja", None, "No such file"),
        ("a.jinja", b"", "does not use `messages`"),
        ("a.jinja", b"\n{% if messages %}", "error in line 2"),
        ("a.jinja", b"{{ messages }} caf\xe9", "not UTF-8"),
        ("a.json", b"{}", "no chat_template"),
    ],
)
def test_a_template_file_that_cannot_work_is_refused_with_the_cause(tmp_path, name, data, message):
    if data is not None:
        (tmp_path / name).write_bytes(data)
    with pytest.raises(ConfigError, match=message):
        read_template_file(tmp_path / name)
