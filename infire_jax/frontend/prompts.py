"""The three kinds of prompt, and the checks of them that hold for every model."""

import dataclasses
import json
from collections.abc import Mapping
from typing import Any, TypeAlias

from infire_jax.errors import InvalidRequest
from infire_jax.frontend import documents, values
from infire_jax.frontend.tools import Tools, function_name, read_tools
from infire_jax.text.chat.shape import Message

# Many templates drop a message of any other role without a word.
ROLES = ("system", "user", "assistant", "tool", "developer")
REASONING_EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")
MAX_MESSAGES = 2**14

_SET_BY_US = ("self", "messages", "tools", "add_generation_prompt", "continue_final_message")
_REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
_FURTHER_KEYS = {"assistant": ("tool_calls", *_REASONING_KEYS, "refusal"), "tool": ("tool_call_id",)}
# Clients add these to a reply and send it back whole. None has anything that the content lacks.
_CLIENTS_KEYS = ("parsed", "annotations", "cache_control", "provider_specific_fields")


@dataclasses.dataclass(frozen=True)
class Chat:
    messages: tuple[Message, ...]
    tools: Tools | None = None
    variables: Mapping[str, Any] = dataclasses.field(default_factory=dict)  # for the template
    add_generation_prompt: bool = True
    continue_final_message: bool = False


Prompt: TypeAlias = str | tuple[int, ...] | Chat


def read_prompt(value: Any) -> Prompt:
    """Check a prompt of text or token ids."""
    value = values.plain(value)
    with values.blaming("prompt"):
        if isinstance(value, str):
            return values.text("the prompt", value)
        if not values.is_list(value):
            values.refuse("a prompt", "a string or a list of token ids", value)
        if set(map(type, value)) == {int} and min(value) >= 0 and max(value) <= values.INT32_MAX:
            return tuple(value)  # thirty times as fast, which tells on a list that is far too long
        return tuple(values.token_id("the prompt", token) for token in value)


def read_chat(
    value: Any,
    tools: Any = None,
    tool_choice: Any = None,
    parallel_tool_calls: Any = None,
    chat_template_kwargs: Any = None,
    reasoning_effort: Any = None,
    add_generation_prompt: Any = None,
    continue_final_message: Any = None,
) -> Chat:
    """Check a chat. Each argument is as in a request to OpenAI's chat completions."""
    with values.blaming("messages"):
        if not values.is_list(value) or not value:
            values.refuse("a chat", 'a list of messages such as {"role": "user", "content": "Hello"}', value)
        values.at_most("the chat", len(value), MAX_MESSAGES, "messages")
        messages = tuple(_read_message(f"message {index}", message) for index, message in enumerate(value))
    with values.blaming("chat_template_kwargs"):
        variables = _read_variables("chat_template_kwargs", chat_template_kwargs)
    with values.blaming("reasoning_effort"):
        variables = _with_effort(variables, reasoning_effort)
    offered = read_tools(tools, tool_choice, parallel_tool_calls)
    return Chat(
        messages,
        offered,
        variables,
        *_read_ending(messages[-1], add_generation_prompt, continue_final_message),
    )


def _with_effort(variables: dict[str, Any], effort: Any) -> dict[str, Any]:
    if effort is None:
        return variables
    if effort not in REASONING_EFFORTS:
        values.refuse("reasoning_effort", f"one of {', '.join(REASONING_EFFORTS)}", effort)
    # Most templates know no levels, only one of these switches.
    switches = {"enable_thinking": False, "thinking": False} if effort == "none" else {}
    return switches | variables | {"reasoning_effort": str(effort)}


def _read_ending(last: Message, new_turn: Any, continues: Any) -> tuple[bool, bool]:
    """Whether the prompt ends with the start of a new turn, and whether within the last message."""
    with values.blaming("add_generation_prompt"):
        new_turn = new_turn if new_turn is None else values.flag("add_generation_prompt", new_turn)
    with values.blaming("continue_final_message"):
        continues = continues is not None and values.flag("continue_final_message", continues)
        if continues and new_turn:
            raise InvalidRequest("continue_final_message and add_generation_prompt cannot both be true")
        if continues and "tool_calls" in last:
            raise InvalidRequest("the final message has tool_calls, so it cannot be continued")
    return not continues if new_turn is None else new_turn, continues


def _read_variables(name: str, value: Any) -> dict[str, Any]:
    if not isinstance(value, Mapping | None):
        values.refuse(name, 'a dict such as {"enable_thinking": False}', value)
    variables: dict[str, Any] = documents.read(name, value or {})
    for key in variables:
        if key in _SET_BY_US or key.endswith("_token"):
            raise InvalidRequest(f"{name} cannot set {key}")
    return variables


def _read_message(name: str, message: Any) -> Message:
    if hasattr(message, "model_dump"):  # a reply of OpenAI's client
        message = message.model_dump(exclude={"parsed"})
    if not isinstance(message, Mapping):
        values.refuse(name, "a dict with a role and a content", message)
    role = values.text(f"the role of {name}", message.get("role"))
    if role not in ROLES:
        values.refuse(f"the role of {name}", f"one of {', '.join(ROLES)}", role)
    known = ("role", "content", "name", *_FURTHER_KEYS.get(role, ()))
    for key, value in message.items():
        if key not in (*known, *_CLIENTS_KEYS) and value is not None and value != []:
            raise InvalidRequest(
                f"{name} has the key {key!r}; only {', '.join(known)} are supported in the role {role}"
            )
    read: dict[str, Any] = {"role": role}
    if calls := message.get("tool_calls"):
        if not values.is_list(calls):
            values.refuse(f"the tool_calls of {name}", "a list", calls)
        read["tool_calls"] = [_read_call(f"call {index} of {name}", call) for index, call in enumerate(calls)]
    for key in ("tool_call_id", "name"):
        if message.get(key):
            read[key] = values.label(f"the {key} of {name}", message[key])
    if key := next((key for key in _REASONING_KEYS if message.get(key) not in (None, "", [])), ""):
        read["reasoning_content"] = values.text(f"the {key} of {name}", message[key])
    content = message.get("content") or message.get("refusal") or message.get("content")
    absent = content is None and (calls or "reasoning_content" in read)
    return read | {"content": None if absent else _read_content(name, content)}


def _read_content(name: str, content: Any) -> str | list[dict[str, str]]:
    if not values.is_list(content):
        return values.text(f"the content of {name}", content)
    for part in content:
        if not isinstance(part, Mapping) or part.get("type") != "text":
            wanted = '{"type": "text", "text": ...}, since no model is served with images, audio or files'
            values.refuse(f"each part of {name}", wanted, part)
    texts = [values.text(f"the text of a part of {name}", part.get("text")) for part in content]
    return [{"type": "text", "text": text} for text in texts] or ""


def _read_call(name: str, call: Any) -> dict[str, Any]:
    # Most templates expect the arguments as a dict, and some as the text that was written.
    function = call.get("function") if isinstance(call, Mapping) else None
    if not isinstance(function, Mapping) or call.get("type") not in (None, "function"):
        values.refuse(name, '{"id": ..., "function": {"name": ..., "arguments": ...}}', call)
    given: Any = function.get("arguments") or {}
    reader = documents.parse if isinstance(given, str) else documents.read
    if not isinstance(arguments := reader(f"the arguments of {name}", given), dict):
        values.refuse(f"the arguments of {name}", "a JSON object", given)
    return {
        "id": values.label(f"the id of {name}", call.get("id") or ""),
        "type": "function",
        "function": {
            "name": function_name(f"the name of {name}", function.get("name")),
            "arguments": arguments,
        },
        "written": given if isinstance(given, str) else json.dumps(arguments, ensure_ascii=False),
    }
