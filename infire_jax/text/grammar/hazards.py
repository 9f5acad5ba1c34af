"""Finds what would take llguidance too much work for one token, to refuse it before a reply begins."""

import collections
import itertools
import json
import re
from collections.abc import Iterator
from typing import Any

from infire_jax.errors import InvalidRequest
from infire_jax.text.grammar.places import OF_LEXEMES, Branch, Property, places, side_by_side
from infire_jax.text.grammar.simplifying import Schema

MAX_FORCED_BYTES = 2**14  # in a row
MAX_ALTERNATIVES = 2048  # at one place; the parser's time for a token grows with their square

_RULE = re.compile(r"^\w+: (%json )?((?(1).*|/.*/))$", re.MULTILINE)
_LENGTHS = ("minLength", "maxLength")
_SHORT_PATTERN = 64  # characters


def too_much_dictated() -> InvalidRequest:
    return InvalidRequest(f"the structure dictates more than {MAX_FORCED_BYTES} bytes in a row")


def doubtful_parts(source: str) -> list[str]:
    """Refuse what is plainly too much, and give a grammar for each part whose cost only a trial can tell."""
    parts = []
    for is_schema, rule in _RULE.findall(source):
        if not is_schema:
            parts += [rule] * _may_be_costly(rule)
            continue
        for branches in places(json.loads(rule)):
            _check(branches)
            parts += [f"%json {json.dumps(each, ensure_ascii=False)}" for each in _doubtful(branches)]
    return [f"start: {part}" for part in dict.fromkeys(parts)]


def _check(branches: list[Branch]) -> None:
    if (count := _alternatives(branches)) > MAX_ALTERNATIVES:
        raise InvalidRequest(
            f"the schema has {count} alternatives at one place (optional properties, and objects or arrays "
            f"to choose from); the limit is {MAX_ALTERNATIVES}"
        )
    for branch in branches:
        for text in (*_values(branch), *(each.name for each in branch.properties())):
            if (
                isinstance(text, str)
                and len(json.dumps(text, ensure_ascii=False).encode()) > MAX_FORCED_BYTES
            ):
                raise too_much_dictated()


def _values(branch: Branch) -> list[Any]:
    return [*itertools.chain(*branch.all("enum", list)), *branch.all("const", str | dict | list)]


def _alternatives(branches: list[Branch]) -> int:
    """The most ways that the parser keeps open at once. Strings and numbers are left to the lexer."""
    objects = [branch for branch in branches if branch.may_be("object") and not _values(branch)]
    return max([sum(map(_beginnings, branches)), *map(_optional_at_once, side_by_side(objects))])


def _beginnings(branch: Branch) -> int:
    if values := _values(branch):
        return sum(isinstance(value, dict | list) for value in values)
    required = [each.required for each in branch.properties()]
    least = max(branch.all("minProperties", int), default=0)
    if least == sum(required) + 1 and not branch.all("maxProperties", int):
        return required.count(False) ** 2 // 2  # llguidance makes a branch for each that could be the one
    return branch.may_be("object") or branch.may_be("array")


def _optional_at_once(group: list[list[Property]]) -> int:
    after = collections.Counter[str | None]()  # by the property that was written last
    for properties in group:
        run = 0
        for each in reversed(properties):
            after[each.name] += run
            run = 0 if each.required else run + 1
        after[None] += run
    return max(after.values(), default=0)


def _doubtful(branches: list[Branch]) -> Iterator[Schema]:
    for branch in branches:
        for pattern in itertools.chain(*branch.all("patternProperties", dict)):
            yield from [{"type": "string", "pattern": pattern}] * _may_be_costly(pattern)
    lexemes = [
        each
        for each in branches
        if any(each.all(key, str | int | float) for key in ("pattern", "multipleOf", *_LENGTHS))
    ]
    patterns = [pattern for each in lexemes for pattern in each.all("pattern", str)]
    lengths = sum(any(each.all(key, int) for key in _LENGTHS) for each in lexemes)
    multiples = any(each.all("multipleOf", int | float) for each in lexemes)
    if multiples or len(patterns) + lengths > 1 or any(map(_may_be_costly, patterns)):
        options = [
            {"allOf": [{key: part[key] for key in OF_LEXEMES if key in part} for part in each.parts]}
            for each in lexemes
        ]
        yield {"type": ["string", "number"], "anyOf": options}


def _may_be_costly(pattern: str) -> bool:
    return "{" in pattern or len(pattern) > _SHORT_PATTERN
