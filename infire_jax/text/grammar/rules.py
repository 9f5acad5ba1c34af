"""Each kind of constraint as an expression in llguidance's dialect of Lark."""

import json
from collections.abc import Iterable, Mapping
from typing import Any

import llguidance

from infire_jax.errors import InvalidRequest
from infire_jax.text.grammar.schemas import check_schema
from infire_jax.text.grammar.simplifying import simplified

ANY_OBJECT = {"type": "object"}

# One line, with a space at most after a comma or a colon: given free whitespace, small models never end.
_JSON_OPTIONS = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")


def json_schema(schema: Mapping[str, Any]) -> str:
    check_schema(schema)
    schema = simplified(dict(schema))
    return f"%json {json.dumps({**schema, 'x-guidance': _JSON_OPTIONS}, ensure_ascii=False)}"


def regex(pattern: str) -> str:
    if (len(pattern) - len(pattern.rstrip("\\"))) % 2:
        raise InvalidRequest("the regex ends with a lone backslash")
    escaped = llguidance.regex_to_lark(pattern, "d")  # or \d would allow the digits of every script
    return f"/{escaped}/" if pattern else '""'


def choices(texts: Iterable[str]) -> str:
    return " | ".join(map(literal, dict.fromkeys(texts)))
