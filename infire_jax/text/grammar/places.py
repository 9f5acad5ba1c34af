"""Finds each place that a value can have in a schema's JSON, and all the schemas that may hold there at once.

llguidance follows every branch that still fits the reply, so its work for a token depends on these.
"""

import collections
import itertools
import json
import urllib.parse
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple, TypeAlias

from infire_jax.errors import InvalidRequest
from infire_jax.text.grammar.schemas import objects_in
from infire_jax.text.grammar.simplifying import Schema

OF_LEXEMES = (
    *("type", "pattern", "format", "minLength", "maxLength"),
    *("multipleOf", "minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"),
)  # the keywords that strings and numbers are matched by
_CONSTRAINING = {
    *(*OF_LEXEMES, "const", "enum", "items", "prefixItems"),
    *(
        "properties",
        "required",
        "additionalProperties",
        "patternProperties",
        "minProperties",
        "maxProperties",
    ),
}
_MOST_STEPS = 2**19

_Ids: TypeAlias = tuple[int, ...]  # schemas that must all hold, by their `id`, since they may be recursive


class Property(NamedTuple):
    name: str
    required: bool
    schemas: list[Any]


class Branch(NamedTuple):
    """One way for a value to fit: it fits all of the `parts`, whose references and branches are followed."""

    parts: list[Schema]

    def all(self, keyword: str, kind: Any) -> list[Any]:
        return [part[keyword] for part in self.parts if isinstance(part.get(keyword), kind)]

    def size(self) -> int:
        """The steps that it takes to look at the branch."""
        return 1 + sum(map(_size, self.parts))

    def may_be(self, name: str) -> bool:
        listed = all(name in types for types in self.all("type", list))
        return listed and all(each == name for each in self.all("type", str))

    def properties(self) -> list[Property]:
        """In the order of a reply."""
        required = {name for names in self.all("required", list) for name in names if isinstance(name, str)}
        found: dict[str, Property] = {}
        for properties in self.all("properties", dict):
            for name, schema in properties.items():
                found.setdefault(name, Property(name, name in required, [])).schemas.append(schema)
        return list(found.values())


def side_by_side(objects: list[Branch]) -> Iterator[list[list[Property]]]:
    """Stretches of the objects' properties, grouped where one reply may be within several at once."""
    groups = [[collections.deque(branch.properties()) for branch in objects]]
    while groups:
        group = list(filter(None, groups.pop()))
        if not all(each[0].required for each in group):
            yield list(map(list, group))
            continue
        # Each branch must write its next property, so another name or tag parts their ways.
        heads = [each.popleft() for each in group]
        yield [[head] for head in heads]
        tags, apart = [_tag(head.schemas) for head in heads], collections.defaultdict(list)
        tagged = all(tags)
        for head, tag, rest in zip(heads, tags, group, strict=True):
            apart[head.name, tag if tagged else ""].append(rest)
        groups += apart.values()


def places(schema: Schema) -> Iterator[list[Branch]]:
    return Search(schema).places()


class Search:
    """Follows the references and branches of one schema, within a limit on its work."""

    def __init__(self, root: Schema) -> None:
        self._root, self._steps, self._most_steps = root, 0, _MOST_STEPS
        self._nodes = {id(node): node for node in objects_in(root)}
        self._named = {
            lead + node[key]: node
            for node in self._nodes.values()
            for lead, key in (("#", "$anchor"), ("", "$id"))
            if isinstance(node.get(key), str)
        }

    def places(self) -> Iterator[list[Branch]]:
        waiting, seen = [[self._ids([self._root])]], set()
        while waiting:
            if (place := frozenset(found := self._branches(waiting.pop()))) not in seen:
                seen.add(place)
                self._spend(sum(_size(self._nodes[each]) for ids in found for each in ids))
                yield (branches := [Branch([self._nodes[each] for each in ids]) for ids in found])
                waiting += [*self._in_objects(branches), *self._in_arrays(branches)]

    def _spend(self, steps: int) -> None:
        self._steps += steps
        if self._steps > self._most_steps:
            raise InvalidRequest("the schema's branches combine in too many ways; use fewer anyOf and allOf")

    def _ids(self, schemas: Iterable[Any]) -> _Ids:
        return tuple(dict.fromkeys(id(schema) for schema in schemas if isinstance(schema, dict)))

    def _branches(self, place: list[_Ids]) -> list[_Ids]:
        waiting, seen, found = [(_Ids(), ids) for ids in place], set(), dict[_Ids, None]()
        while waiting:
            done, rest = state = waiting.pop()
            self._spend(1 + (len(done) + len(rest)) // 32)
            if state in seen:
                continue
            seen.add(state)
            if not rest:
                found[done] = None
            elif rest[0] in done:
                waiting.append((done, rest[1:]))
            else:
                node = self._nodes[rest[0]]
                done += rest[:1] * (not node.keys().isdisjoint(_CONSTRAINING))
                joined = self._ids([self.resolve(node.get("$ref")), *_listed(node.get("allOf"))])
                for one in _listed(node.get("anyOf")) or [True]:
                    for other in _listed(node.get("oneOf")) or [True]:
                        ids = (*joined, *self._ids([one, other]), *rest[1:])
                        self._spend(len(ids) // 32 + (other is not True))
                        waiting.append((done, tuple(dict.fromkeys(ids))))
        return list(found)

    def resolve(self, reference: Any) -> Any:
        if not isinstance(reference, str):
            return None
        document, _, pointer = urllib.parse.unquote(reference).partition("#")
        node: Any = self._named.get(reference) or self._named.get(document, self._root)
        for key in pointer.split("/")[1:]:
            if isinstance(node, list):
                node = node[int(key)] if key.isdecimal() and len(key) < 9 and int(key) < len(node) else None
            elif isinstance(node, dict):
                node = node.get(key.replace("~1", "/").replace("~0", "~"))
        return node

    def _in_objects(self, branches: list[Branch]) -> Iterator[list[_Ids]]:
        objects = [branch for branch in branches if branch.may_be("object")]
        further = [
            [schema]
            for branch in objects
            for schema in (
                *branch.all("additionalProperties", dict),
                *(each for patterns in branch.all("patternProperties", dict) for each in patterns.values()),
            )
        ]
        yield list(map(self._ids, further))
        for group in side_by_side(objects):
            by_name = collections.defaultdict[str, list[_Ids]](list)
            for each in itertools.chain(*group):
                by_name[each.name].append(self._ids(each.schemas))
            yield from by_name.values()

    def _in_arrays(self, branches: list[Branch]) -> Iterator[list[_Ids]]:
        arrays = [branch for branch in branches if branch.may_be("array")]
        yield [self._ids(items) for branch in arrays if (items := branch.all("items", dict))]
        by_index = collections.defaultdict[int, list[_Ids]](list)
        for branch in arrays:
            for items in (*branch.all("prefixItems", list), *branch.all("items", list)):
                for index, item in enumerate(items):
                    by_index[index].append(self._ids([item]))
        yield from by_index.values()


def _size(node: Schema) -> int:
    """The steps that it takes to look at a schema, without those within it."""
    sizes = [(key, len(node[key])) for key in _CONSTRAINING if isinstance(node.get(key), str | list | dict)]
    return sum(size // 16 if key in ("enum", "const", "pattern", "type") else size for key, size in sizes)


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else []


def _tag(schemas: list[Any]) -> str:
    """The JSON of the one value that a property can have, if that is plain to see."""
    for schema in schemas:
        match schema:
            case {"const": value} | {"enum": [value]}:
                return json.dumps(value)
    return ""
