"""What a model's chat template knows of tools, found by trying it, and what has to be done for it."""

import dataclasses
import functools
import json
from collections.abc import Mapping, Sequence
from typing import Any

from infire_jax.errors import InvalidRequest
from infire_jax.text.calls.formats import FORMATS, CallFormat
from infire_jax.text.chat_template import ChatTemplate

_QUESTION = {"role": "user", "content": "?"}
_TOOL = {
    "type": "function",
    "function": {
        "name": "probe",
        "description": "probed",
        "parameters": {"type": "object", "properties": {}},
    },
}


@dataclasses.dataclass(frozen=True)
class Dialect:
    format: CallFormat
    lists_tools: bool  # DeepSeek's templates leave that to the system message
    writes_calls: bool  # Granite 3's pass over a message's `tool_calls`

    def adapt(
        self, messages: Sequence[Mapping[str, Any]], tools: Sequence[Mapping[str, Any]]
    ) -> list[dict[str, Any]]:
        """The conversation, such that the template shows every tool and every earlier call."""
        adapted, ids, count = [], dict[str, str](), 0
        for message in map(dict, messages):
            if given := message.pop("tool_calls", None):
                calls = [
                    call | {"id": self.format.call_id(call["id"], call["function"]["name"], number)}
                    for number, call in enumerate(given, count)
                ]
                ids |= {old["id"]: new["id"] for old, new in zip(given, calls, strict=True)}
                if self.writes_calls:
                    message["tool_calls"] = calls
                else:
                    message["content"] += self.format.write(calls, count)
                count += len(calls)
            if message.get("tool_call_id") in ids:
                message["tool_call_id"] = ids[message["tool_call_id"]]
            adapted.append(message)
        if tools and not self.lists_tools:
            system = [adapted.pop(0)["content"]] if adapted[0]["role"] == "system" else []
            adapted.insert(0, {"role": "system", "content": "\n\n".join([*system, self._listing(tools)])})
        return adapted

    def _listing(self, tools: Sequence[Mapping[str, Any]]) -> str:
        functions = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
        example = self.format.write([_call(self.format, "NAME", {"PARAMETER": "VALUE"})])
        return (
            f"## Tools\n\nYou can call these functions:\n{functions}\n\nWrite calls in this form:\n{example}"
        )


def dialect_of(template: ChatTemplate) -> Dialect:
    dialect = _detect(template)
    if dialect is None:
        problem = "has none" if not _lists_tools(template) else "writes calls in a format that is not known"
        raise InvalidRequest(f"tools are not supported for this model: its chat template {problem}")
    return dialect


@functools.lru_cache(maxsize=16)
def _detect(template: ChatTemplate) -> Dialect | None:
    for candidate in FORMATS:
        if not all(sign in (template.source or "") for sign in candidate.signs):
            continue
        call = _call(candidate, "probe", {"probed_key": "probed_value"})
        turn = {"role": "assistant", "content": "", "tool_calls": [call]}
        shown = _render(template, [_QUESTION, turn], None)
        writes_calls = "probed_value" in shown
        # Families share markers: Qwen3-Coder has Qwen's around a body of XML.
        expected = candidate.write([call]).partition("probed_value")[0]
        if not writes_calls or "".join(expected.split()) in "".join(shown.split()):
            return Dialect(candidate, _lists_tools(template), writes_calls)
    return None


def _lists_tools(template: ChatTemplate) -> bool:
    return "probe" in _render(template, [_QUESTION], [_TOOL])


def _call(call_format: CallFormat, name: str, arguments: dict[str, str]) -> dict[str, Any]:
    function = {"name": name, "arguments": arguments}
    return {"id": call_format.call_id("call", name, 0), "type": "function", "function": function}


def _render(template: ChatTemplate, messages: list[Any], tools: list[Any] | None) -> str:
    try:
        return template.render(messages, tools=tools)
    except InvalidRequest:
        return ""
