"""The many spellings of structured output: OpenAI's, vLLM's old and new ones, and our own."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from infire_jax.errors import InvalidRequest
from infire_jax.frontend import values
from infire_jax.frontend.params import CONSTRAINTS
from infire_serve.openai.fields import refuse_unless

_VLLM_NAMES = {"json": "json_schema", "json_object": "json_object", "regex": "regex", "choice": "choices"}
_TOP_LEVEL = {name: name for name in CONSTRAINTS} | {f"guided_{old}": new for old, new in _VLLM_NAMES.items()}


class Constraint(NamedTuple):
    spelling: str  # the body's field
    name: str  # the field of `SamplingParams`
    value: Any


def read_constraint(body: Mapping[str, Any]) -> Constraint | None:
    asked = [each for each in _spellings(body) if each.value is not None and each.value is not False]
    if any(each.name == "json_schema" for each in asked):
        # A schema only narrows JSON mode, which clients of vLLM often leave on beside `guided_json`.
        asked = [each for each in asked if (each.spelling, each.name) != ("response_format", "json_object")]
    if len(asked) > 1:
        first, second = (each.spelling for each in asked[:2])
        raise InvalidRequest(f"{first} and {second} each ask for a structure; a reply has one", second)
    return asked[0] if asked else None


def _spellings(body: Mapping[str, Any]) -> Iterator[Constraint]:
    with values.blaming("response_format"):
        yield from _response_format(body.get("response_format"))
    with values.blaming("structured_outputs"):
        yield from _structured_outputs(body.get("structured_outputs", {}))
    for spelling, name in _TOP_LEVEL.items():
        yield Constraint(spelling, name, body.get(spelling))


def _response_format(value: Any) -> Iterator[Constraint]:
    match value:
        case None | {"type": "text"}:
            pass
        case {"type": "json_schema", "json_schema": {"schema": schema}} if schema is not None:
            yield Constraint("response_format", "json_schema", schema)
        case {"type": "json_object", **rest} if not any(rest.values()):
            yield Constraint("response_format", "json_object", True)
        case _:
            wanted = (
                '{"type": "text"}, {"type": "json_object"} or '
                '{"type": "json_schema", "json_schema": {"name": ..., "schema": ...}}'
            )
            values.refuse("response_format", wanted, value)


def _structured_outputs(value: Any) -> Iterator[Constraint]:
    if not isinstance(value, Mapping):
        values.refuse("structured_outputs", f"an object with one of {', '.join(_VLLM_NAMES)}", value)
    for key, setting in value.items():
        if key in _VLLM_NAMES:
            yield Constraint("structured_outputs", _VLLM_NAMES[key], setting)
        elif key != "disable_fallback" and setting is not False:
            refuse_unless(f"structured_outputs.{key[:64]}", setting)
