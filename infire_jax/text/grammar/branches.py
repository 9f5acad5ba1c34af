"""Takes a schema apart one value at a time, for grammars of other notations than JSON."""

import json
from collections.abc import Iterable
from typing import Any

from infire_jax.text.grammar.places import Branch, Search
from infire_jax.text.grammar.simplifying import Schema, rewrite

KINDS = ("string", "integer", "number", "boolean", "null", "object", "array")

_KIND_OF = {str: "string", int: "integer", float: "number", bool: "boolean", dict: "object", list: "array"}
_NOTHING: Schema = {"enum": []}  # the schema `false`
_NAMING = ("$id", "$anchor", "$schema", "$defs", "definitions")


class Brancher(Search):
    """Follows the references and branches of any part of one schema, with work in proportion to its size."""

    def __init__(self, root: Schema) -> None:
        super().__init__(root)
        self._most_steps = 2**12 + 64 * len(self._nodes) + len(json.dumps(root))
        self._found: dict[tuple[int, ...], list[Branch]] = {}

    def branches(self, schemas: Iterable[Any]) -> list[Branch]:
        """Each way for a value to fit all of the schemas."""
        if (ids := self._ids(schemas)) not in self._found:
            self._found[ids] = [Branch([self._nodes[at] for at in each]) for each in self._branches([ids])]
        self._spend(sum(each.size() for each in self._found[ids]))
        return self._found[ids]

    def standalone(self, schema: Schema) -> Schema:
        """A part of the schema as a document of its own, with all that it refers to."""
        targets, numbers = list[Any](), dict[int, int]()

        def detach(part: Schema) -> Schema:
            self._spend(1)
            part = {key: value for key, value in part.items() if key not in _NAMING}
            if (target := self.resolve(part.get("$ref"))) is not None:
                if numbers.setdefault(id(target), len(targets)) == len(targets):
                    targets.append(target)
                part["$ref"] = f"#/$defs/{numbers[id(target)]}"
            return part

        document: Schema = rewrite(schema, detach)
        definitions = {str(number): rewrite(target, detach) for number, target in enumerate(targets)}
        return document | {"$defs": definitions}

    def _ids(self, schemas: Iterable[Any]) -> tuple[int, ...]:
        nodes = [_NOTHING if each is False else each for each in schemas]
        self._nodes.update((id(node), node) for node in nodes if isinstance(node, dict))
        return super()._ids(nodes)


def kind_of(value: Any) -> str:
    return _KIND_OF.get(type(value), "null")


def listed_values(branch: Branch) -> list[Any] | None:
    """The values that every `enum` and `const` of the branch allows, or None if it has neither."""
    lists = [*branch.all("enum", list), *([part["const"]] for part in branch.parts if "const" in part)]
    if not lists:
        return None
    first, *rest = ({json.dumps(value, sort_keys=True): value for value in values} for values in lists)
    return [value for key, value in first.items() if all(key in other for other in rest)]


def kinds_of(branch: Branch) -> set[str]:
    """The types that a value of the branch may have. Where it has "number", it has "integer" too."""
    allowed = [[name] for name in branch.all("type", str)] + branch.all("type", list)
    if (values := listed_values(branch)) is not None:
        allowed.append(list(set(map(kind_of, values))))
    return {
        kind
        for kind in KINDS
        if all(kind in names or (kind == "integer" and "number" in names) for names in allowed)
    }


def property_schemas(branch: Branch, name: str | None) -> list[Any]:
    """The schemas that hold for a property. None stands for any that the branch does not list."""
    return [
        listed[name]
        if isinstance(listed := part.get("properties"), dict) and name in listed
        else part.get("additionalProperties", True)
        for part in branch.parts
    ]


def item_schemas(branch: Branch) -> list[list[Any]]:
    """The schemas of each item that has its own, and last those of all further items."""
    parts = [
        (part["items"], part.get("additionalItems", True))
        if isinstance(part.get("items"), list)
        else (part.get("prefixItems", []), part.get("items", True))
        for part in branch.parts
    ]
    count = max((len(first) for first, _ in parts), default=0)
    return [[first[at] if at < len(first) else rest for first, rest in parts] for at in range(count + 1)]


def schema_of(value: Any) -> Schema:
    """A schema that only this object or array fits, with no `const` at its top."""
    if isinstance(value, list):
        items = [{"const": each} for each in value]
        return {"prefixItems": items, "items": False, "minItems": len(value)}
    properties = {key: {"const": each} for key, each in value.items()}
    return {"properties": properties, "required": list(value), "additionalProperties": False}
