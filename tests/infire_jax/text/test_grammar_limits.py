"""A structure within the stated limits works to its end, or is refused up front in plain words."""

import dataclasses
import json
import random
import re

import jsonschema
import pytest

from infire_jax import InvalidRequest, SamplingParams
from infire_jax.frontend.prompts import read_chat
from infire_jax.text.grammar import hazards, places
from tests.checkpoints import EOS_ID
from tests.infire_jax.text.test_grammar import allowed, grammar_of, replies, validator_of
from tests.tool_templates import with_tools

FLAG = {"type": "boolean"}
ENGINE_WORDS = re.compile(r"panic|backtrace|\.rs:|lexer|lexeme|fuel|Parser Error|limits\.", re.IGNORECASE)


@pytest.fixture(scope="module")
def validator(tiny_model):
    return validator_of(tiny_model)


def closed(properties, required=()):
    return {
        "type": "object",
        "properties": properties,
        "required": list(required),
        "additionalProperties": False,
    }


def optional(count, prefix="p"):
    return closed({f"{prefix}{index}": FLAG for index in range(count)})


def late(schema):
    """The schema as a reply's second value, so that the first mask tells nothing of it."""
    return closed({"first": FLAG, "second": schema}, ["first", "second"])


@pytest.mark.parametrize(
    "schema",
    [
        optional(600),
        optional(1024),
        optional(1024) | {"additionalProperties": {"type": "null"}},
        {"anyOf": [optional(1024), optional(1024, "q")]},
        {"enum": [{"a": index} for index in range(2048)]},
        optional(64) | {"minProperties": 1},
        {"anyOf": [closed({"tag": {"const": tag}} | optional(700)["properties"], ["tag"]) for tag in "abc"]},
    ],
    ids=["600", "1024", "open", "two branches", "objects", "at least one", "tagged branches"],
)
def test_a_wide_schema_works_to_its_end(validator, schema):
    for reply in replies(validator, 1, json_schema=late(schema)):
        jsonschema.validate(json.loads(reply), late(schema), jsonschema.Draft202012Validator)


THREE = [optional(700, prefix) for prefix in "pqr"]
TOO_WIDE, TOO_AMBIGUOUS = "alternatives at one place .* the limit is 2048$", "too much work for each token"


@pytest.mark.parametrize(
    ("schema", "message"),
    [
        ({"anyOf": [optional(1024), optional(1024, "q"), optional(1, "r")]}, TOO_WIDE),
        ({"enum": [{"a": index} for index in range(2049)]}, TOO_WIDE),
        (optional(65) | {"minProperties": 1}, TOO_WIDE),
        ({"allOf": [{"properties": each["properties"]} for each in THREE]}, TOO_WIDE),
        ({"anyOf": [closed({"same": each}, ["same"]) for each in THREE]}, TOO_WIDE),
        ({"anyOf": [{"type": "array", "items": each} for each in THREE]}, TOO_WIDE),
        (
            {
                "$defs": {"a/b": THREE},
                "anyOf": [{"$ref": f"#/properties/second/$defs/a~1b/{at}"} for at in range(3)],
            },
            TOO_WIDE,
        ),
        ({"const": "a" * 2**14}, "dictates more than 16384"),
        ({"type": "string", "pattern": "^[ab]c{20000}$"}, "dictates more than 16384"),
        ({"type": "string", "pattern": "^((.{1,20}){1,20}){1,20}$"}, TOO_AMBIGUOUS),
        ({"type": "object", "patternProperties": {"^((.{1,20}){1,20}){1,20}$": FLAG}}, TOO_AMBIGUOUS),
        ({"type": "integer", "multipleOf": 99991, "minimum": 1, "maximum": 10**15}, TOO_AMBIGUOUS),
    ],
    ids=lambda value: json.dumps(value)[:24],
)
def test_a_schema_that_would_fail_late_in_a_reply_is_refused_before_it(validator, schema, message):
    with pytest.raises(InvalidRequest, match=message):
        grammar_of(validator, json_schema=late(schema))


@pytest.mark.parametrize(
    ("regex", "message"),
    [("[ab]c{1000000000}", "dictates more than"), ("[ab]((.{1,20}){1,20}){1,20}", TOO_AMBIGUOUS)],
)
def test_a_regex_that_would_fail_late_in_a_reply_is_refused_before_it(validator, regex, message):
    with pytest.raises(InvalidRequest, match=message):
        grammar_of(validator, regex=regex)


def test_the_search_for_wide_places_is_bounded(validator, monkeypatch):
    monkeypatch.setattr(places, "_MOST_STEPS", 1000)
    schema = {"allOf": [{"anyOf": [{"minimum": at}, {"maximum": at}]} for at in range(40)]}
    with pytest.raises(InvalidRequest, match="combine in too many ways"):
        grammar_of(validator, json_schema=schema)


def test_a_panic_is_put_in_plain_words_and_prints_nothing(validator, capfd):
    schema = closed(
        {f"o{index}": {"properties": {f"{index}_{at}": {} for at in range(1000)}} for index in range(14)}
    )
    with pytest.raises(InvalidRequest, match=r"cannot be enforced: it is too large; use fewer .* repeats$"):
        grammar_of(validator, json_schema=schema)
    assert capfd.readouterr().err == ""


@pytest.mark.parametrize(
    "params", [{"regex": "[ab]((.{1,30}){1,30}){1,30}"}, {"json_schema": late({"anyOf": THREE * 2})}]
)
def test_what_is_not_foreseen_ends_its_reply_in_plain_words(tiny_model, monkeypatch, capfd, params):
    monkeypatch.setattr(hazards, "doubtful_parts", lambda source: [])
    monkeypatch.setattr(hazards, "MAX_ALTERNATIVES", 400)
    validator = validator_of(tiny_model)
    grammar_of(validator, **params)
    with pytest.raises(InvalidRequest, match=TOO_AMBIGUOUS) as refusal:
        list(replies(validator, **params))
    assert not ENGINE_WORDS.search(str(refusal.value)) and capfd.readouterr().err == ""


def test_a_dictated_text_is_not_tokenized_whole_for_each_token(validator, monkeypatch):
    text, lengths, encode = "the other thing " * 1000, [], validator.tokenizer.encode
    expected = encode(text, add_special_tokens=False)[:50]
    monkeypatch.setattr(validator.tokenizer, "encode", lambda text: lengths.append(len(text)) or encode(text))
    matcher = grammar_of(validator, regex="(the other thing ){1000}").start()
    for token in expected:
        assert allowed(matcher) == [token]
        matcher.advance([token])
    assert max(lengths) <= 256


def test_a_long_reply_can_be_resumed_though_it_takes_more_fuel_than_one_token_has(validator):
    schema = {"type": "string", "pattern": r"^(\S+ ){0,9000}\S+$", "maxLength": 90000}
    matcher = grammar_of(validator, json_schema=schema).start()
    matcher.advance(b'"' + b"some few words " * 700 + b'end"')
    assert matcher.complete


def random_regex(chance, depth=3):
    if not depth:
        return chance.choice(["a", "é", " ", r"\w", r"\d", ".", "[a-f]", r"\s", "[^x]"])
    one, other = (random_regex(chance, chance.randrange(depth)) for _ in range(2))
    most = chance.choice([2, 5, 30, 500, 30000])
    repeat = chance.choice(["*", "+", "?", f"{{{most}}}", f"{{1,{most}}}"])
    return chance.choice([one + other, f"({one}|{other})", f"({one}){repeat}", f"({one}{other}){repeat}"])


def random_schema(chance, depth=3):
    size = chance.choice([1, 2, 3, 10, 300] if depth == 1 else [1, 2, 3])
    if not depth:
        return chance.choice(
            [
                *(FLAG, {}, {"$ref": "#"}, {"const": chance.randrange(9)}, {"enum": ["a", [1], {"b": None}]}),
                {"type": "string", "maxLength": chance.choice([1, 40, 10**6])},
                {"type": "string", "format": chance.choice(["email", "uri", "date-time"])},
                {"type": "string", "pattern": f"^{random_regex(chance)}$"},
                {"type": "number", "multipleOf": chance.choice([0.01, 7, 1000]), "maximum": 10**6},
            ]
        )
    few = [random_schema(chance, depth - 1) for _ in range(3)]
    inner = chance.choices(few, k=size)
    properties = {f"{chance.choice('pq')}{index}": each for index, each in enumerate(inner)}
    some = [name for name in properties if chance.random() < 0.3]
    return chance.choice(
        [
            *(closed(properties), closed(properties, some), {"type": "object", "properties": properties}),
            *({"anyOf": inner}, {"allOf": inner[:2]}, {"type": "array", "prefixItems": inner}),
            {"type": "array", "items": inner[0], "minItems": size, "maxItems": size * 1000},
        ]
    )


def walk(validator, seed, tokens=60):
    """Whether a random structure is accepted. If it is, a random reply to it must not fail."""
    chance = random.Random(seed)
    params = {"json_schema": random_schema(chance)} if seed % 2 else {"regex": random_regex(chance, 4)}
    try:
        matcher = grammar_of(validator, **params).start()
    except InvalidRequest as refusal:
        assert not ENGINE_WORDS.search(str(refusal)), seed
        return False
    for _ in range(tokens):
        if matcher.complete:
            break
        matcher.advance([chance.choice([token for token in allowed(matcher) if token != EOS_ID])])
    return True


def test_random_structures_are_refused_up_front_or_do_not_fail(validator, capfd):
    assert 35 < sum(walk(validator, seed) for seed in range(50)) < 50
    assert capfd.readouterr().err == ""


@pytest.mark.parametrize("family", ["qwen", "llama3", "mistral", "kimi"])
def test_as_many_random_tools_as_may_be_offered_do_not_fail(folder, family):
    chance = random.Random(0)
    parts = [FLAG, {"type": "string", "maxLength": 3}, {"enum": [1, "a"]}, optional(5)]
    functions = [
        {
            "name": f"f{at}",
            "strict": True,
            "parameters": closed(dict(zip("abc", chance.choices(parts, k=3), strict=True))),
        }
        for at in range(128)
    ]
    tools = [{"type": "function", "function": function} for function in functions]
    validator = dataclasses.replace(validator_of(with_tools(folder, family)), max_model_len=2**17)
    chat = read_chat([{"role": "user", "content": "x"}], tools, "required")
    grammar = validator.validate(chat, SamplingParams()).request.grammar
    matcher, whole = grammar.start(), 0
    for _ in range(400):
        whole += EOS_ID in (tokens := allowed(matcher))
        if (token := chance.choice(tokens)) == EOS_ID:
            matcher = grammar.start()
        else:
            matcher.advance([token])
    assert whole
