"""JSON from a caller, such as a schema: bounded in depth and size before anything recurses into it."""

import json
import math
from collections.abc import Mapping
from typing import Any

from infire_jax.errors import InvalidRequest
from infire_jax.frontend import values

MAX_DEPTH = 64  # objects and arrays, one inside the other
MAX_LENGTH = 2**18  # characters, without spaces between the values


def parse(name: str, text: str, wrapping: int = 0) -> Any:
    values.at_most(name, len(text), 4 * MAX_LENGTH, "characters")  # it may be indented
    try:
        document = json.loads(text)
    except RecursionError:
        raise _too_deep(name) from None
    except ValueError as error:
        raise InvalidRequest(f"{name} is not valid JSON: {error}") from None
    return read(name, document, wrapping)


def read(name: str, document: Any, wrapping: int = 0) -> Any:
    """A copy in plain dicts and lists. The outermost `wrapping` levels do not count as depth."""
    room = MAX_LENGTH + 1  # each value is counted with a comma or a colon after it

    def take(characters: int) -> None:
        nonlocal room
        if (room := room - characters) < 0:
            raise InvalidRequest(f"{name} is too large; the limit is {MAX_LENGTH} characters of JSON")

    def copy(value: Any, depth: int) -> Any:
        if isinstance(value, str):
            take(len(value) + 3)
            return values.text(f"a string in {name}", value)
        if isinstance(value, Mapping) or values.is_list(value):
            take(2 if len(value) else 3)
            if depth == MAX_DEPTH:
                raise _too_deep(name)
            if not isinstance(value, Mapping):
                return [copy(item, depth + 1) for item in value]
            return {copy(_key(name, key), depth): copy(item, depth + 1) for key, item in value.items()}
        finite = isinstance(value, int | float) and -math.inf < value < math.inf and abs(value) < 2**1024
        if not finite and value is not None:
            values.refuse(f"each value in {name}", "one that JSON has", value)
        take(len(str(value)) + 1)
        return value

    return copy(document, -wrapping)


def write(document: Any) -> str:
    """In the order given, which is the order in which a reply has its properties."""
    return json.dumps(document, ensure_ascii=False, separators=(",", ":"))


def _key(name: str, key: Any) -> str:
    return key if isinstance(key, str) else values.refuse(f"each key in {name}", "a string", key)


def _too_deep(name: str) -> InvalidRequest:
    return InvalidRequest(f"{name} is nested too deeply; the limit is {MAX_DEPTH} levels")
