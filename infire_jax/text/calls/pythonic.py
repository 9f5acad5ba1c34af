"""Reads calls that are written as a Python list, as Llama 4 often does. Nothing is evaluated."""

import ast
import json
import warnings
from typing import Any

_JSON_WORDS = {"true": True, "false": False, "null": None}
_SOURCE = "<a model's reply>"

# Python warns of such things as "\d" in a string, and a model's slips do not belong in the log.
warnings.filterwarnings("ignore", module=_SOURCE)


def read_calls(text: str) -> list[tuple[str, str]]:
    """The name and JSON arguments of each call in `[name(key=value), ...]`; none if the text is not that."""
    try:
        whole = ast.parse(text.strip(), _SOURCE, mode="eval").body
        return list(map(_call, whole.elts)) if isinstance(whole, ast.List) else []
    except (MemoryError, OverflowError, RecursionError, SyntaxError, TypeError, ValueError):
        return []


def _call(node: ast.expr) -> tuple[str, str]:
    if not isinstance(node, ast.Call) or node.args:
        raise ValueError
    arguments = {keyword.arg: _value(keyword.value) for keyword in node.keywords}
    if None in arguments or len(arguments) < len(node.keywords):
        raise ValueError
    written = json.dumps(arguments, ensure_ascii=False, allow_nan=False)
    return ast.unparse(node.func), written.encode().decode()  # which refuses a lone surrogate


def _value(node: ast.expr) -> Any:
    match node:
        case ast.Name(id=word) if word in _JSON_WORDS:
            return _JSON_WORDS[word]
        case ast.List(elts=items):
            return list(map(_value, items))
        case ast.Dict(keys=keys, values=values):
            return {key and _value(key): _value(value) for key, value in zip(keys, values, strict=True)}
    return ast.literal_eval(node)
