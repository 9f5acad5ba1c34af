"""What a model's chat template knows of tools, found by trying it, and what has to be done for it."""

import dataclasses
import functools
import json
from collections.abc import Mapping, Sequence
from typing import Any

from infire_jax.errors import InvalidRequest
from infire_jax.text.calls.formats import FORMATS, CallFormat
from infire_jax.text.chat.shape import Message, Shape, probe_call, said, shape_of, text_of
from infire_jax.text.chat_template import ChatTemplate


@dataclasses.dataclass(frozen=True)
class Dialect:
    format: CallFormat

    def adapt(
        self, messages: Sequence[Message], tools: Sequence[Mapping[str, Any]], shape: Shape
    ) -> list[Message]:
        """The conversation, such that a template of this shape shows every tool and every earlier call."""
        adapted, ids, count = [], dict[str, str](), 0
        for message in map(dict, messages):
            if given := message.pop("tool_calls", None):
                calls = [
                    call | {"id": self.format.call_id(call["id"], call["function"]["name"], number)}
                    for number, call in enumerate(given, count)
                ]
                ids |= {old["id"]: new["id"] for old, new in zip(given, calls, strict=True)}
                if _writes_calls(shape, self.format):
                    message["tool_calls"] = calls
                else:
                    message["content"] = text_of(message) + self.format.write(calls, count)
                if self.format.channels and (text := text_of(message)):
                    # The template shows this text as thinking, and refuses a turn that has both.
                    thoughts = filter(None, [message.get("reasoning_content"), text])
                    message |= {"content": None, "reasoning_content": "\n\n".join(thoughts)}
                count += len(calls)
            if message.get("tool_call_id") in ids:
                message["tool_call_id"] = ids[message["tool_call_id"]]
            adapted.append(message)
        if tools and not shape.lists_tools:  # DeepSeek's templates leave that to the system message
            system = [text_of(adapted.pop(0))] if adapted[0]["role"] in ("system", "developer") else []
            adapted.insert(0, said("system", "\n\n".join([*system, self._listing(tools)])))
        return adapted

    def adapt_tools(self, tools: Sequence[Mapping[str, Any]]) -> Sequence[Mapping[str, Any]]:
        if not self.format.channels:
            return tools
        # gpt-oss's template fails on a function that has no description.
        return [
            {
                **tool,
                "function": tool["function"] | {"description": tool["function"].get("description") or ""},
            }
            for tool in tools
        ]

    def _listing(self, tools: Sequence[Mapping[str, Any]]) -> str:
        functions = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
        example = self.format.write([_call(self.format, "NAME", {"PARAMETER": "VALUE"})])
        return (
            f"## Tools\n\nYou can call these functions:\n{functions}\n\nWrite calls in this form:\n{example}"
        )


def dialect_of(template: ChatTemplate) -> Dialect:
    if (dialect := detect(template)) is None:
        problem = (
            "writes calls in a format that is not known" if shape_of(template).lists_tools else "has none"
        )
        raise InvalidRequest(f"tools are not supported for this model: its chat template {problem}")
    return dialect


@functools.lru_cache(maxsize=16)
def detect(template: ChatTemplate) -> Dialect | None:
    fitting = []
    for candidate in FORMATS:
        if not all(sign in (template.source or "") for sign in candidate.signs):
            continue
        shown = shape_of(template).shown(_exchange(candidate)[:2])
        if _start_of_a_call(candidate) in shown:
            return Dialect(candidate)
        # Families share markers: GLM has Qwen's around a body of its own.
        if "probed_value" not in shown or _count_calls(shown, candidate):
            fitting.append(candidate)
    return Dialect(fitting[0]) if fitting else None


@functools.lru_cache(maxsize=16)
def _writes_calls(shape: Shape, call_format: CallFormat) -> bool:
    """Whether a template shows calls.

    Granite 3's skips them, and DeepSeek-V3's opens only the first turn's.
    """
    exchange = _exchange(call_format)
    if shown := shape.shown(exchange * 2):
        return _count_calls(shown, call_format) >= 2
    return "probed_value" in shape.shown(exchange[:2])


def _exchange(call_format: CallFormat) -> list[Message]:
    call = _call(call_format, "probe", {"probed_key": "probed_value"})
    result = said("tool", ".", tool_call_id=call["id"])
    return [said("user", "?"), said("assistant", "", tool_calls=[call]), result, said("assistant", ".")]


def _start_of_a_call(call_format: CallFormat) -> str:
    if call_format.channels:  # templates order the header otherwise than the model does
        return "to=functions.probe"
    return call_format.write(_exchange(call_format)[1]["tool_calls"]).partition("probed_value")[0]


def _count_calls(shown: str, call_format: CallFormat) -> int:
    return "".join(shown.split()).count("".join(_start_of_a_call(call_format).split()))


def _call(call_format: CallFormat, name: str, arguments: dict[str, str]) -> dict[str, Any]:
    return probe_call(name, arguments, call_format.call_id("call", name, 0))
