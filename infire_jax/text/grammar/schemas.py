"""Refuses the schemas that llguidance would take minutes over, or would get wrong without a word."""

from collections.abc import Iterator, Mapping
from typing import Any

from infire_jax.errors import InvalidRequest

# The compiler's time grows with the square of each.
MAX_PROPERTIES = 1024  # of one object
MAX_PATTERNS_LENGTH = 8192  # the characters of all distinct patterns

_EXACT_INTEGERS = 2**53  # the compiler holds numbers as doubles


def check_schema(schema: Mapping[str, Any]) -> None:
    if "x-guidance" in schema:  # it could make the compiler pass over keywords that it lacks
        raise InvalidRequest("the keyword x-guidance is not supported")
    patterns = set()
    for keyword, value in (entry for part in objects_in(schema) for entry in part.items()):
        match keyword, value:
            case "properties" | "required", dict() | list() if len(value) > MAX_PROPERTIES:
                raise InvalidRequest(f"{keyword} has {len(value)} names; the limit is {MAX_PROPERTIES}")
            case "pattern", str():
                patterns.add(value)
            case "patternProperties", dict():
                patterns.update(value)
            case "const" | "enum", _:
                for number in value if isinstance(value, list) else [value]:
                    if isinstance(number, int) and abs(number) > _EXACT_INTEGERS:
                        raise InvalidRequest(f"{keyword} has an integer beyond 2**53; make it a string")
    if (length := sum(map(len, patterns))) > MAX_PATTERNS_LENGTH:
        raise InvalidRequest(f"the patterns have {length} characters; the limit is {MAX_PATTERNS_LENGTH}")


def objects_in(value: Any) -> Iterator[Any]:
    """Every object of a JSON document."""
    waiting = [value]
    while waiting:
        if isinstance(value := waiting.pop(), Mapping):
            yield value
            waiting += value.values()
        elif isinstance(value, list):
            waiting += value
