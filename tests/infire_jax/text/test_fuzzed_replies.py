"""Damaged replies in every format of calls are read without an error, and alike however they are split."""

import json
import random
import subprocess
import sys

import pytest

from infire_jax.text.calls.formats import FORMATS, parts
from infire_jax.text.calls.parser import CallParser
from infire_jax.text.thinking import Splitter, Thinking

NAMES = ("f", "a.b-c")
ARGUMENTS = (
    "{}",
    '{"a": [1, "é\\n", {"b": null}]}',
    '"{\\"a\\": 1}"',
    '"\\ud800"',
    "null",
    '{"a": NaN}',
    "[]",
)
OBJECTS = ({}, {"a": "007", "b c": [1, 'é"\n', {"b": None}]}, {"a": True, "": ""}, {"a": "<a>\n", "b": -1.5})
SCRAPS = (
    *("<parameter=", "<function=f>", "True", "[{a:" * 2000),
    *'{}[]()",:;=\\ \n\t\x00\xa0<>|é🌶',
    *("```json", "```", '"name"', '"function"', '{"function": {"name": "f"}}', '{"name": ["f"]}', " " * 40),
    *(
        "[" * 2000,
        '{"a":' * 2000,
        "9" * 5000,
        "1e999",
        "[f(a=1)]",
        "[f(a={1}, b=(2,), **c)]",
        "[f(a={[]: 1})]",
    ),
    *(f"[f(a={'9' * 400}+1j)]", "[f(a='\\ud800')]", "[f(a=b'x', c=...)]", "[" + "f." * 3000 + "f()]"),
)


def damaged(chance, pieces, scraps):
    for _ in range(chance.choice([0, 1, 1, 2, 5])):
        at, other = sorted(chance.randint(0, len(pieces)) for _ in range(2))
        scrap = [chance.choice(scraps)]
        pieces[at:at] = chance.choice([scrap, scrap, pieces[at:other]])
        del pieces[other : other + chance.choice([0, 0, 1, 99])]
    return "".join(pieces)


def splits(chance, text):
    """Whole, at random places, and by characters."""
    cuts = sorted(chance.randint(0, len(text)) for _ in range(chance.randint(1, 8)))
    yield [text]
    yield [text[begin:end] for begin, end in zip([0, *cuts], [*cuts, None], strict=True)]
    yield [*text[:200], text[200:]]


def random_reply(chance, call_format):
    calls = [
        {
            "id": "abcdefghi",
            "function": {"name": chance.choice([*NAMES, "g"]), "arguments": chance.choice(OBJECTS)},
            "written": chance.choice(ARGUMENTS),
        }
        for _ in range(chance.randint(1, 3))
    ]
    written = parts(call_format.write(calls)) if chance.random() < 0.8 else [chance.choice(SCRAPS)]
    opening, closing = call_format.wrapper if call_format.wrapper and chance.random() < 0.5 else ("", "")
    pieces = [chance.choice(["", "", " \n", "Well. "]), opening, *written, closing]
    return damaged(chance, pieces, [*SCRAPS, *sorted(call_format.markers) * 4, call_format.alias or ""])


@pytest.mark.parametrize("special", [False, True])
@pytest.mark.parametrize("call_format", FORMATS, ids=lambda each: each.name)
def test_calls_are_read_alike_however_a_reply_is_split(call_format, special, replies=150):
    chance, called = random.Random(0), 0
    tokens = {marker: token for token, marker in enumerate(sorted(call_format.markers)) if special}
    for _ in range(replies):
        reply, options = random_reply(chance, call_format), {"enforced": chance.random() < 0.3}
        signed, results = reply, []
        for marker, token in tokens.items():
            signed = signed.replace(marker, CallParser(call_format, tokens, NAMES).sign(token))
        for pieces in splits(chance, signed):
            parser = CallParser(call_format, tokens, NAMES, skip_special_tokens=False, **options)
            streamed = "".join(map(parser.push, pieces))
            rest, calls = parser.finish()
            results.append((streamed + rest, calls))
        assert results == results[:1] * 3, reply
        text, calls = results[0]
        assert calls or text == reply
        text.encode()
        for name, arguments in calls:
            assert name in NAMES and isinstance(json.loads(arguments.encode(), parse_int=str), dict)
        called += bool(calls)
    assert replies / 20 < called < replies


def split_by_the_plain_rule(reply, form):
    thinking, rest = form.phase != "start", reply.lstrip(" \t\r\n")
    if form.phase != "thinking" and rest.startswith(form.opening):
        thinking, rest = True, rest.removeprefix(form.opening)
    if not thinking:
        return "", reply
    thought, _, answer = (reply if form.phase == "thinking" else rest.lstrip()).partition(form.closing)
    return thought.rstrip(), answer.lstrip() if form.gap else answer


@pytest.mark.parametrize("phase", ["start", "opened", "thinking"])
@pytest.mark.parametrize(
    "marks", [("<think>", "</think>"), ("\u0101", "\u0102"), ("\u0101thought", "\u0102"), ("a b", "aab a")]
)
def test_thinking_is_split_off_by_the_plain_rule_however_a_reply_is_split(marks, phase):
    chance = random.Random(0)
    scraps = [*marks, *(mark[:cut] for mark in marks for cut in (1, 2, -1)), *" \nx", " \n" * 20]
    for _ in range(200):
        form = Thinking(*marks, chance.choice(["", "\n"]), phase, gap=chance.random() < 0.5)
        reply = damaged(chance, ["\n", marks[0], " so ", marks[1], "\n\n", "Hi"], scraps)
        for pieces in splits(chance, reply):
            splitter = Splitter.of(form)
            read = [*map(splitter.push, pieces), splitter.finish()]
            assert tuple(map("".join, zip(*read, strict=True))) == split_by_the_plain_rule(reply, form), reply


def test_python_s_warnings_about_a_reply_are_not_printed():
    program = (
        "from infire_jax.text.calls.pythonic import read_calls as read\n"
        r"""print(len(read(r'[f(a="\d")]')), read('[f(a=1if 1else 2)]'))"""
    )
    done = subprocess.run(
        [sys.executable, "-Walways", "-c", program], capture_output=True, text=True, check=True
    )
    assert (done.stdout, done.stderr) == ("1 []\n", "")
