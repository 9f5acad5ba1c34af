"""The grammar of a function's arguments in a notation other than JSON.

It counts on the schema having compiled as JSON, which refuses the keywords that no notation enforces.
"""

import json
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from infire_jax.errors import InvalidRequest
from infire_jax.text.calls.argument_types import ArgumentTypes, Expected
from infire_jax.text.calls.notations import Braced, Notation, Tagged
from infire_jax.text.grammar import bare_strings, rules
from infire_jax.text.grammar.bare_strings import ANY
from infire_jax.text.grammar.branches import (
    Brancher,
    item_schemas,
    kind_of,
    kinds_of,
    listed_values,
    property_schemas,
    schema_of,
)
from infire_jax.text.grammar.places import Branch
from infire_jax.text.grammar.schemas import objects_in
from infire_jax.text.grammar.simplifying import simplified

_LACKING = ("patternProperties", "minProperties", "maxProperties")
_LETTER = r'[^\s\x00-\x1f:,{}\[\]<>"]'
_BARE_KEY = f"{_LETTER}+( {_LETTER}+)*"
_TAGGED_KEY = r"[^\s\x00-\x1f<>]+( [^\s\x00-\x1f<>]+)*"
_INTEGER = "-?(0|[1-9][0-9]*)"
_NUMBERS = {"integer": _INTEGER, "number": rf"{_INTEGER}(\.[0-9]+)?([eE][+-]?[0-9]+)?"}
_OPENINGS = {"object": "{", "array": "["}
_WORDS = {"true": True, "false": False, "null": None}


def arguments_rules(
    name: str, notation: Notation | None, special: Mapping[str, int], schema: Mapping[str, Any]
) -> list[str]:
    """Lines of Lark that define the rule `name` as the arguments. With no notation, they are JSON."""
    if notation is None:
        return [f"{name}: {rules.json_schema(schema)}"]
    grammar = _Grammar(name, special, schema)
    try:
        if isinstance(notation, Tagged):
            whole = _TaggedGrammar(grammar, notation, ArgumentTypes.of(schema)).arguments()
        else:
            whole = _BracedGrammar(grammar, notation).value([grammar.root])
    except RecursionError:
        raise _refusal("references are nested too deeply") from None
    if whole is None:
        raise _refusal("no arguments fit the schema")
    return [f"{name}: {whole}", *(f"{rule}: {body}" for body, rule in grammar.rules.items())]


def _refusal(reason: str) -> InvalidRequest:
    return InvalidRequest(f"the structure cannot be enforced in this model's format of calls: {reason}")


class _Grammar:
    """The rules so far, and the pieces that notations share. None is an expression that nothing fits."""

    def __init__(self, name: str, special: Mapping[str, int], schema: Mapping[str, Any]) -> None:
        self.name, self._special, self.root = name, special, simplified(dict(schema))
        self._marker = re.compile(f"({'|'.join(map(re.escape, special)) or '(?!)'})")
        self.brancher = Brancher(self.root)
        self.rules: dict[str, str] = {}  # the names, by their bodies
        self._room = 2**17 + 128 * len(json.dumps(self.root))  # many arguments may refer to one large schema
        for part in objects_in(self.root):
            if isinstance(part.get("$ref"), str) and self.brancher.resolve(part["$ref"]) is None:
                raise _refusal(f"the $ref {part['$ref'][:80]} is not found")

    def rule(self, body: str, terminal: bool = False) -> str:
        self._room -= len(body)
        if self._room < 0:
            raise _refusal("it is too large; use fewer references to large schemas")
        name = f"{self.name}_{len(self.rules)}"
        return self.rules.setdefault(body, name.upper() if terminal else name)

    def any_of(self, options: Iterable[str | None]) -> str | None:
        found = dict.fromkeys(option for option in options if option is not None)
        return self.rule(f"({' | '.join(found)})") if found else None

    def text(self, text: str) -> str:
        """A text of the format, whose markers may be special tokens."""
        pieces = filter(None, self._marker.split(text))
        return " ".join(
            f"<[{self._special[each]}]>" if each in self._special else rules.literal(each) for each in pieces
        )

    def string(self, conditions: Sequence[str], after: str) -> str:
        """A bare string and the text that ends it. They are one terminal, as the lexer never goes back."""
        plain = self._marker.split(after)[0]
        if closing := plain.strip():
            conditions = [*conditions, f"~({ANY} {rules.literal(closing)} {ANY})"]
        terminal = self.rule(f"({' & '.join(conditions)}) {self.text(plain)}", terminal=True)
        return f"{terminal} {self.text(after[len(plain) :])}"

    def as_json(self, branch: Branch, kinds: set[str]) -> str | None:
        if not kinds:
            return None
        # The branch has already taken its choice of each of these.
        followed = ("$ref", "allOf", "anyOf", "oneOf", "$defs", "definitions")
        parts = [{key: each for key, each in part.items() if key not in followed} for part in branch.parts]
        schema = self.brancher.standalone({"allOf": [{"type": sorted(kinds)}, *parts]})
        return self.rule(rules.json_schema(schema))

    def words(self, branch: Branch, others: Mapping[str, str]) -> list[str]:
        """The spellings of true, false and null that fit."""
        kinds, values = kinds_of(branch), listed_values(branch)
        return [
            rules.literal(spelling)
            for spelling, word in {**{word: word for word in _WORDS}, **others}.items()
            if kind_of(_WORDS[word]) in kinds
            and (values is None or any(value is _WORDS[word] for value in values))
        ]

    def containers(self, branch: Branch, kind: str) -> list[Branch]:
        """A branch's objects or arrays, with each one that an `enum` lists as a branch of its own."""
        if kind not in kinds_of(branch):
            return []
        if (values := listed_values(branch)) is None:
            return [branch]
        return [Branch([*branch.parts, schema_of(value)]) for value in values if kind_of(value) == kind]

    def keys(self, branch: Branch) -> dict[str, bool]:
        """An object's named properties, and whether each is required."""
        for keyword in _LACKING:
            if any(keyword in part for part in branch.parts):
                raise _refusal(f'unsupported keyword "{keyword}"')
        required = dict.fromkeys((name for names in branch.all("required", list) for name in names), True)
        return {each.name: False for each in branch.properties()} | required

    def other_key(self, pattern: str, taken: Iterable[str]) -> str:
        excluded = rules.choices(taken)
        return self.rule(f"({rules.regex(pattern)}{f' & ~({excluded})' * bool(excluded)})", terminal=True)

    def entries(self, named: Sequence[tuple[str | None, bool]], other: str | None, comma: str) -> str | None:
        """Entries in their order, each with whether it is required, and then any number of `other`."""
        rest = self.rule(f"({comma} {other})*") if other else '""'
        first = f"({other} {rest})?" if other else '""'
        for entry, required in reversed(named):
            if entry is None and required:
                return None
            if entry is not None:
                first = self.rule(f"{entry} {rest}" + ("" if required else f" | {first}"))
                rest = self.rule(f"({comma} {entry}){'' if required else '?'} {rest}")
        return first if comma else rest


class _TaggedGrammar:
    def __init__(self, grammar: _Grammar, notation: Tagged, types: ArgumentTypes) -> None:
        self._grammar, self._notation, self._types = grammar, notation, types

    def arguments(self) -> str | None:
        grammar = self._grammar
        branches = grammar.brancher.branches([grammar.root])
        objects = [each for branch in branches for each in grammar.containers(branch, "object")]
        entries = grammar.any_of(map(self._entries, objects))
        return entries and f"{entries} {grammar.text(self._notation.end)}"

    def _entries(self, branch: Branch) -> str | None:
        grammar, types, named = self._grammar, self._types, []
        for key, required in (keys := grammar.keys(branch)).items():
            if not re.fullmatch(_TAGGED_KEY, key):
                raise _refusal(f"an argument cannot have the name {json.dumps(key[:80])}")
            entry = self._entry(rules.literal(key), property_schemas(branch, key), types[key])
            named.append((entry, required))
        other = grammar.other_key(_TAGGED_KEY, [*keys, *types.listed])
        return grammar.entries(named, self._entry(other, property_schemas(branch, None), types.others), "")

    def _entry(self, key: str, schemas: list[Any], expected: Expected) -> str | None:
        grammar, notation = self._grammar, self._notation
        branches, after = grammar.brancher.branches(schemas), notation.after_value
        options = list[str | None]()
        if any(not branch.parts for branch in branches):  # whatever it is read as fits
            branches, options = [], [grammar.string([ANY], after)]
        for branch in branches:
            kinds, values = kinds_of(branch), listed_values(branch)
            others = grammar.as_json(branch, kinds & {*_NUMBERS, *_OPENINGS})
            if others := grammar.any_of([others, *grammar.words(branch, notation.words)]):
                options.append(f"{others} {grammar.text(after)}")
            if "string" in kinds:
                unlike = self._unlike_others(expected) if values is None else []
                options.append(grammar.string([*bare_strings.conditions(branch), *unlike], after))
        value = grammar.any_of(options)
        before, middle = grammar.text(notation.before_key), grammar.text(notation.before_value)
        return value and grammar.rule(f"{before} {key} {middle} {value}")

    def _unlike_others(self, expected: Expected) -> list[str]:
        """Keeps a string from being read as a value of another type, by the parser or by the lexer."""
        kinds, notation = expected.kinds, self._notation
        words = self._grammar.words(Branch([{"type": list(kinds)}]), notation.words)
        scalars = [*words, *(rules.regex(pattern) for kind, pattern in _NUMBERS.items() if kind in kinds)]
        ended = f"({rules.literal(notation.after_value[0])} {ANY})?"
        return [
            *(f"~({scalar} {ended})" for scalar in scalars),
            *(f"~({rules.literal(first)} {ANY})" for kind, first in _OPENINGS.items() if kind in kinds),
        ]


class _BracedGrammar:
    def __init__(self, grammar: _Grammar, notation: Braced) -> None:
        self._grammar, self._quote = grammar, notation.quote
        self._names: dict[tuple[tuple[int, ...], ...], str | None] = {}
        self._recursive: set[str | None] = set()

    def value(self, schemas: list[Any]) -> str | None:
        grammar = self._grammar
        branches = grammar.brancher.branches(schemas)
        if (key := tuple(tuple(map(id, branch.parts)) for branch in branches)) in self._names:
            self._recursive.add(self._names[key])
            return self._names[key]
        # The name comes first, since a value may contain itself.
        name = self._names[key] = f"{grammar.name}_value_{len(self._names)}"
        body = grammar.any_of([option for branch in branches for option in self._options(branch)])
        if body is None and name in self._recursive:
            raise _refusal("no value fits a part of the schema that refers to itself")
        if body is None:
            self._names[key] = None
        else:
            grammar.rules[f"{body} // {name}"] = name  # the comment keeps equal bodies apart
        return self._names[key]

    def _options(self, branch: Branch) -> list[str | None]:
        grammar, kinds = self._grammar, kinds_of(branch)
        return [
            self._string(bare_strings.conditions(branch)) if "string" in kinds else None,
            grammar.as_json(branch, kinds & {*_NUMBERS}),
            *grammar.words(branch, {}),
            *map(self._object, grammar.containers(branch, "object")),
            *map(self._array, grammar.containers(branch, "array")),
        ]

    def _string(self, conditions: list[str]) -> str:
        return f"{self._grammar.text(self._quote)} {self._grammar.string(conditions, self._quote)}"

    def _object(self, branch: Branch) -> str | None:
        grammar, named = self._grammar, []
        keys = grammar.keys(branch)
        for key in sorted(keys, key=str.lower):  # as the model has seen them
            written = (
                rules.literal(key) if re.fullmatch(_BARE_KEY, key) else self._string([rules.literal(key)])
            )
            value = self.value(property_schemas(branch, key))
            named.append((value and f'{written} ":" {value}', keys[key]))
        other = self.value(property_schemas(branch, None))
        other = other and f'{grammar.other_key(_BARE_KEY, keys)} ":" {other}'
        entries = grammar.entries(named, other, '","')
        return entries and f'"{{" {entries} "}}"'

    def _array(self, branch: Branch) -> str | None:
        *items, further = map(self.value, item_schemas(branch))
        least = int(max(branch.all("minItems", int | float), default=0))
        bounds = [*map(int, branch.all("maxItems", int | float))]
        bounds += [at for at, item in enumerate([*items, further]) if item is None]
        if (most := min(bounds, default=None)) is not None and most < least:
            return None
        items, rest = (items or [further])[:most], ""
        if most is None or most > len(items):
            counts = f"{max(least - len(items), 0)},{'' if most is None else most - len(items)}"
            rest = f'("," {further}){{{counts}}}'
        for at, item in reversed(list(enumerate(items))):
            comma = '","' if at else ""
            rest = self._grammar.rule(f"({comma} {item} {rest}){'?' if at >= least else ''}")
        return f'"[" {rest} "]"'
