"""What a request asks of the form of its reply: a structure, calls, or either."""

import dataclasses
import json
from collections.abc import Mapping
from typing import Any

from infire_jax.frontend import values
from infire_jax.frontend.params import SamplingParams
from infire_jax.frontend.tools import Tools
from infire_jax.text.calls.dialect import dialect_of
from infire_jax.text.calls.enforcing import calls_grammar
from infire_jax.text.calls.formats import CallFormat
from infire_jax.text.calls.parser import CallParser
from infire_jax.text.grammar import rules
from infire_jax.text.tokenizer import Tokenizer

_NO_ARGUMENTS = {"type": "object", "additionalProperties": False}


def structure_rule(params: SamplingParams) -> str | None:
    if isinstance(params.json_schema, str):
        return rules.json_schema(json.loads(params.json_schema))
    if params.json_object:
        return rules.json_schema(rules.ANY_OBJECT)
    if params.regex is not None:
        return rules.regex(params.regex)
    return rules.choices(params.choices) if params.choices else None


@dataclasses.dataclass(frozen=True)
class Calling:
    """A chat's tools, for one model."""

    tools: Tools
    format: CallFormat
    special: Mapping[str, int]  # the format's markers that are tokens with no text

    @classmethod
    def of(cls, tools: Tools, tokenizer: Tokenizer) -> "Calling":
        call_format = dialect_of(tokenizer.chat_template).format
        ids = {marker: tokenizer.added_ids.get(marker) for marker in sorted(call_format.markers)}
        special = {
            marker: token
            for marker, token in ids.items()
            if token is not None and not tokenizer.token_bytes(token)
        }
        return cls(tools, call_format, special)

    def parser(self) -> CallParser:
        return CallParser(self.format, self.special, self.tools.callable)

    def grammar(self, structure: str | None) -> str | None:
        """None where nothing is promised of the calls, so that the model writes as it would."""
        functions, required = self.tools.callable, self.tools.choice == "required"
        strict = {name for name, function in functions.items() if required or function.get("strict")}
        if not strict and self.tools.parallel and structure is None:
            return None
        schemas = {
            name: _arguments_schema(function) if name in strict else rules.ANY_OBJECT
            for name, function in functions.items()
        }
        return calls_grammar(
            self.format,
            self.special,
            schemas,
            parallel=self.tools.parallel,
            required=required,
            structure=structure,
        )


def _arguments_schema(function: Mapping[str, Any]) -> dict[str, Any]:
    schema = function.get("parameters") or _NO_ARGUMENTS
    if schema.get("type", "object") != "object":
        values.refuse(f"the type of the parameters of {function['name']}", '"object"', schema["type"])
    return {"type": "object", **schema}
