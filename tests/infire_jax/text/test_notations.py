"""Calls whose arguments are not JSON: Qwen's XML, GLM's tags and Gemma 4's braces."""

import json
import random

import jsonschema
import numpy as np
import pytest

from infire_jax import InvalidRequest
from infire_jax.text.calls.formats import FORMATS
from infire_jax.text.calls.notation_grammar import arguments_rules
from infire_jax.text.calls.parser import CallParser
from infire_jax.text.detokenizer import Detokenizer
from tests.checkpoints import EOS_ID
from tests.counting import lines_run
from tests.infire_jax.text.test_calls import HELLO, function, model_of
from tests.tool_templates import QUOTE

NOTATIONS = [each for each in FORMATS if each.notation]
STRING, INTEGER = {"type": "string"}, {"type": "integer"}
TREE = {
    "type": "object",
    "properties": {"n": INTEGER, "kids": {"type": "array", "items": {"$ref": "#/$defs/tree"}, "maxItems": 2}},
    "required": ["n"],
    "additionalProperties": False,
}
# An argument's schema, values that fit it, and values that do not.
CASES = [
    (STRING, ["007", "7", "true", "None", "", " a\n\nb\n", '"q"', "[1]", "a\\n <b> </tool_call> é"], []),
    (INTEGER | {"minimum": 3}, [3, 70], [2, 3.5, "x", None]),
    ({"type": "number"}, [-1.5, 2], [True]),
    ({"type": "boolean"}, [True, False], [1, None]),
    ({"anyOf": [STRING, {"type": "null"}]}, [None, "7", "nullable", "true"], []),
    (
        {"anyOf": [STRING | {"maxLength": 3}, INTEGER | {"minimum": 50}]},
        [51, "007", "5a", "1.5"],
        [7, "abcd"],
    ),
    ({"enum": ["1", 2, None, "a b"]}, ["1", 2, None, "a b"], [3, "a", True]),
    ({"$ref": "#/$defs/code"}, ["12", "x123y"], ["1", "a"]),
    (STRING | {"pattern": "^a[|$]$|^b"}, ["a|", "a$", "bcd"], ["a|x", "cb"]),
    (STRING | {"minLength": 2, "maxLength": 3}, ["é\n", "123"], ["é", "1234"]),
    (
        {"type": "array", "items": STRING, "minItems": 1},
        [["007", 'a,"b"]'], ["</parameter></function>"]],
        [[], [1]],
    ),
    (
        {"type": "array", "prefixItems": [INTEGER, STRING], "items": False},
        [[], [1], [1, "2"]],
        [["1"], [1, "2", 3]],
    ),
    (
        {"type": "array", "items": INTEGER, "minItems": 2, "maxItems": 3},
        [[1, 2], [1, 2, 3]],
        [[1], [1, 2, 3, 4]],
    ),
    ({"$ref": "#/$defs/tree"}, [{"n": 1}], [{}, {"n": "1"}, {"n": 1, "x": 2}, {"kids": [{}], "n": 1}]),
    ({"type": "object", "additionalProperties": INTEGER}, [{}, {"a b": 1, "é": 2}], [{"a": "1"}]),
    ({"const": {"a": [1, "x"]}}, [{"a": [1, "x"]}], [{"a": [1]}, {}]),
    ({}, [1, "a", "007", None, [{"a": False}]], []),
    (False, [], [1, "a"]),
]
FORMATTED = {
    "date": ("2024-02-29", "2023-02-29"),
    "time": ("23:59:01.5+02:00", "24:00:00Z"),
    "date-time": ("2026-12-31T01:02:03Z", "2026-11-31T01:02:03Z"),
    "duration": ("P1Y2MT3H", "PT"),
    "email": ("a.b+c@example.org", "a..b@example.org"),
    "hostname": ("a-b.example", "-a.example"),
    "ipv4": ("10.0.0.255", "10.0.0.256"),
    "ipv6": ("2001:db8::1", "1::2::3"),
    "uuid": ("123e4567-e89b-12d3-a456-426614174000", "123e4567"),
    "uri": ("https://example.org/a%20b?c=d#e", "a b"),
}


@pytest.fixture(scope="module", params=[each.name for each in NOTATIONS])
def model(request, tmp_path_factory):
    return model_of(tmp_path_factory, request.param)


def taking(schema, **more):
    definitions = {"tree": TREE, "code": STRING | {"pattern": r"\d\d"}}
    return {"properties": {"x": schema}, "additionalProperties": False, "$defs": definitions} | more


def written(model, arguments):
    """A call as the family's template shows it in a second turn."""
    call = {"id": "a", "function": {"name": "f", "arguments": json.dumps(arguments)}}
    chat = [*HELLO, {"role": "assistant", "tool_calls": [call]}, {"role": "tool", "content": "."}]
    return model.shown(chat, tools=None).split("assistant\n")[1].split("<|end|>")[0]


def arguments_in(model, reply, schema):
    parser, detokenizer = (
        model.job(tools=function(parameters=schema)).calling.parser(),
        Detokenizer(model.tokenizer),
    )
    for token in model.ids(reply) if isinstance(reply, str) else reply:
        assert not parser.push(detokenizer.push(token) + parser.sign(token))
    text, calls = parser.finish()
    assert not text
    return [json.loads(arguments) for _, arguments in calls]


def allows(model, arguments, schema):
    tools = function(parameters=schema, strict=True)
    return model.allows(written(model, arguments), tools=tools, tool_choice="required")


def test_arguments_come_back_with_their_types_and_are_allowed_only_if_they_fit(model):
    for schema, fitting, others in CASES:
        for value in fitting:
            read = arguments_in(model, written(model, {"x": value}), taking(schema))
            assert json.dumps(read) == json.dumps([{"x": value}]), schema
            assert allows(model, {"x": value}, taking(schema)), (schema, value)
        for value in others:
            assert not allows(model, {"x": value}, taking(schema)), (schema, value)


def test_each_format_of_a_string_is_enforced(model):
    schema = {"properties": {name: STRING | {"format": name} for name in FORMATTED}}
    for name, (right, wrong) in FORMATTED.items():
        assert allows(model, {name: right}, schema) and not allows(model, {name: wrong}, schema), name


def test_required_and_further_arguments_are_enforced(model):
    schema = {"properties": {"a": INTEGER, "ab": STRING, "c": STRING}, "required": ["ab"]}
    schema["additionalProperties"] = {"type": "boolean"}
    for arguments in ({"ab": "1"}, {"a": 1, "ab": "", "c": "2"}, {"ab": "1", "abc": True, "d": False}):
        assert allows(model, arguments, schema)
        assert arguments_in(model, written(model, arguments), schema) == [arguments]
    for arguments in ({}, {"a": 1, "c": ""}, {"ab": "1", "d": 1}, {"ab": "1", "a": True}):
        assert not allows(model, arguments, schema)


def test_whatever_the_grammar_allows_is_read_as_arguments_that_fit(model):
    chance, ended = random.Random(0), 0
    liked = np.ones(320)
    liked[[*b'\n\n<>/|"}],0123456789', *model.tokenizer.added_ids.values()]] = 60
    # A free string ends only by chance, so its end is offered whole.
    ending = model.ids(written(model, {"x": "@"}).partition("@")[2])
    for schema, fitting, _ in CASES:
        schema = taking(schema, required=["x"] * bool(fitting))
        named = {"type": "function", "function": {"name": "f"}}
        grammar = model.job(tools=function(parameters=schema, strict=True), tool_choice=named).request.grammar
        for _ in range(3):
            matcher, reply, planned = grammar.start(), [], []
            while not matcher.complete and len(reply) < 150:
                mask = np.unpackbits(np.frombuffer(matcher.allowed, np.uint8), bitorder="little")
                planned = planned or (ending.copy() if chance.random() < 0.2 else [])
                if not (planned and mask[planned[0]]):
                    planned = chance.choices(range(320), (liked * mask).tolist())
                assert planned[0] != EOS_ID
                reply.append(planned.pop(0))
                matcher.advance(reply[-1:])
            if matcher.complete:
                (arguments,) = arguments_in(model, reply, schema)
                jsonschema.validate(arguments, schema)
                ended += 1
    assert ended > 2 * len(CASES)


def test_a_value_that_does_not_have_its_type_is_handed_on_as_text(model):
    assert arguments_in(model, written(model, {"x": "many"}), taking(INTEGER)) == [{"x": "many"}]


def test_a_string_stays_one_without_its_quotes(model):
    reply = written(model, {"x": "7"}).replace(QUOTE, "")
    assert arguments_in(model, reply, taking(STRING)) == [{"x": "7"}]


@pytest.mark.parametrize(
    ("hard", "message"),
    [
        ({"patternProperties": {"^z": INTEGER}}, "patternProperties"),
        ({"properties": {"n": INTEGER, "s": STRING | {"pattern": "(^a|b)c"}}}, "only at its ends"),
        ({"properties": {"n": INTEGER, "s": {"type": "array", "uniqueItems": True}}}, "uniqueItems"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_cannot_be_enforced_is_refused_if_strict_and_left_out_if_required(model, hard, message):
    schema = {"properties": {"n": INTEGER}, "required": ["n"]} | hard
    with pytest.raises(InvalidRequest, match=message) as refusal:
        model.job(tools=function(parameters=schema, strict=True))
    assert refusal.value.param == "tools"
    options = {"tools": function(parameters=schema), "tool_choice": "required"}
    assert model.allows(written(model, {"n": 1}), **options)
    assert not model.allows(written(model, {"n": "x"}), **options)


def test_a_schema_whose_branches_multiply_is_refused(model):
    either = [{"anyOf": [{"minLength": n}, {"maxLength": n}]} for n in range(30)]
    with pytest.raises(InvalidRequest, match="too many ways"):
        model.job(tools=function(parameters=taking({"allOf": either})))


def test_many_references_to_a_large_schema_do_not_make_a_huge_grammar():
    properties = {f"a{n}": {"$ref": "#/$defs/big", "minimum": n} for n in range(500)}
    schema = {"properties": properties, "$defs": {"big": INTEGER | {"description": "x" * 50_000}}}
    with pytest.raises(InvalidRequest, match="too large"):
        arguments_rules("start", NOTATIONS[0].notation, {}, schema)


@pytest.mark.parametrize("call_format", NOTATIONS, ids=lambda each: each.name)
@pytest.mark.parametrize("value", ["a", '["', '[",\\', [[1]]], ids=str)
def test_the_work_of_reading_grows_no_faster_than_the_arguments(call_format, value):
    def lines(count):
        arguments = {f"k{number}": value for number in range(count)}
        parser = CallParser(call_format, {}, ["f"])
        parser.push(call_format.write([{"id": "", "function": {"name": "f", "arguments": arguments}}]))
        with lines_run() as counter:
            ((_, read),) = parser.finish()[1]
        assert json.loads(read) == arguments
        return counter.count

    lines(1)
    assert lines(200) < 10.5 * lines(20)
