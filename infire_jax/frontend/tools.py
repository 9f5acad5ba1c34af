"""The tools of a chat, in OpenAI's shape, and the checks of them that hold for every model."""

import dataclasses
import re
from collections.abc import Mapping
from typing import Any, Literal

from infire_jax.errors import InvalidRequest
from infire_jax.frontend import documents, values

MAX_TOOLS = 128
WRAPPING = 3  # levels around a schema: the list, the tool and its function

_NAME = re.compile(r"[A-Za-z0-9_.-]{1,64}")


@dataclasses.dataclass(frozen=True)
class Tools:
    """A chat's tools. `offered` goes to the chat template as the caller wrote it."""

    offered: tuple[dict[str, Any], ...]
    choice: Literal["none", "auto", "required"] = "auto"
    named: str | None = None  # the one function that must be called; `choice` is then "required"
    parallel: bool = True
    allowed: tuple[str, ...] | None = None  # if set, the only functions that may be called

    @property
    def callable(self) -> dict[str, dict[str, Any]]:
        """The functions that a reply may call, by name."""
        functions = {tool["function"]["name"]: tool["function"] for tool in self.offered}
        if self.choice == "none":
            return {}
        names = (self.named,) if self.named else self.allowed or functions
        return {name: functions[name] for name in names}


def read_tools(tools: Any, tool_choice: Any, parallel_tool_calls: Any) -> Tools | None:
    with values.blaming("parallel_tool_calls"):
        parallel = parallel_tool_calls is None or values.flag("parallel_tool_calls", parallel_tool_calls)
    with values.blaming("tools"):
        offered = _read_offered([] if tools is None else tools)
    with values.blaming("tool_choice"):
        names = [tool["function"]["name"] for tool in offered]
        match tool_choice:
            case None | "auto" | "none":
                return Tools(offered, tool_choice or "auto", None, parallel) if offered else None
            case "required" if offered:
                return Tools(offered, "required", None, parallel)
            case "required":
                raise InvalidRequest('tool_choice is "required", but there are no tools')
            case {"type": "function", "function": {"name": name}}:
                if name not in names:
                    values.refuse("the function in tool_choice", "one of the tools", name)
                return Tools(offered, "required", name, False)
            case {
                "type": "allowed_tools",
                "allowed_tools": {"mode": "auto" | "required" as mode, "tools": some},
            }:
                if not (allowed := _read_allowed(some, names)) and mode == "required":
                    raise InvalidRequest('allowed_tools has the mode "required", but no tools')
                return Tools(offered, mode if allowed else "none", None, parallel, allowed or None)
        wanted = (
            '"none", "auto", "required", {"type": "function", "function": {"name": NAME}} or '
            '{"type": "allowed_tools", "allowed_tools": {"mode": "auto" or "required", "tools": [...]}}'
        )
        values.refuse("tool_choice", wanted, tool_choice)


def _read_allowed(tools: Any, names: list[str]) -> tuple[str, ...]:
    if not values.is_list(tools):
        values.refuse("the tools in allowed_tools", "a list", tools)
    allowed = []
    for tool in tools:
        match tool:
            case {"type": "function", "function": {"name": str(name)}} if name in names:
                allowed.append(name)
            case _:
                wanted = 'one of the tools, as {"type": "function", "function": {"name": NAME}}'
                values.refuse("each tool in allowed_tools", wanted, tool)
    return tuple(dict.fromkeys(allowed))


def function_name(name: str, value: Any) -> str:
    if not isinstance(value, str) or not _NAME.fullmatch(value):
        values.refuse(name, "1 to 64 letters, digits, underscores, dashes or dots", value)
    return str(value)


def _read_offered(tools: Any) -> tuple[dict[str, Any], ...]:
    if not values.is_list(tools):
        values.refuse("tools", "a list", tools)
    values.at_most("tools", len(tools), MAX_TOOLS, "functions")
    offered = documents.read("tools", tools, WRAPPING)
    seen = set()
    for index, tool in enumerate(offered):
        name = _check_tool(f"tool {index}", tool)
        if name in seen:
            raise InvalidRequest(f"two tools have the name {name}")
        seen.add(name)
    return tuple(offered)


def _check_tool(name: str, tool: Any) -> str:
    function = tool.get("function") if isinstance(tool, Mapping) else None
    if not isinstance(function, Mapping) or tool.get("type") != "function":
        values.refuse(name, '{"type": "function", "function": {"name": ..., "parameters": ...}}', tool)
    for key, kind, wanted in (
        ("description", str, "a string"),
        ("parameters", dict, "a JSON Schema"),
        ("strict", bool, "true or false"),
    ):
        if not isinstance(function.get(key), kind | None):
            values.refuse(f"the {key} of {name}", wanted, function[key])
    return function_name(f"the name of {name}", function.get("name"))
