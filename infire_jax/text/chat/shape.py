"""The shape in which a template reads messages, found by rendering small chats with it."""

import functools
import json
import re
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

from infire_jax.errors import InvalidRequest
from infire_jax.text.chat_template import ChatTemplate

Message: TypeAlias = dict[str, Any]
"""As OpenAI's. `content` is a string, a list of text parts or None; earlier thinking is `reasoning_content`.

A call's `arguments` are a dict, and the call has their JSON text as `written`.
"""

PROBE_TOOL = {
    "type": "function",
    "function": {
        "name": "probe_tool",
        "description": "probed",
        "parameters": {"type": "object", "properties": {}},
    },
}
_PROBE_ID = "probe0000"
_TOOL_ROLES = ("tool", "tool_response", "ipython", "function", "observation", "tool_results")


def text_of(message: Mapping[str, Any]) -> str:
    content = message.get("content") or ""
    return content if isinstance(content, str) else "\n".join(part["text"] for part in content)


def said(role: str, content: Any, **more: Any) -> Message:
    return {"role": role, "content": content, **more}


def probe_call(name: str, arguments: dict[str, str], call_id: str = _PROBE_ID) -> dict[str, Any]:
    function = {"name": name, "arguments": arguments}
    return {"id": call_id, "type": "function", "function": function, "written": json.dumps(arguments)}


class Shape:
    """Gives a template messages as it reads them. What it reads in several forms is left as it was sent."""

    def __init__(self, template: ChatTemplate) -> None:
        self.template = template
        self._keys = set(re.findall(r"""(?:\.|["'])(\w+)""", template.source or ""))
        # Each probe below renders with what the earlier ones have found.
        self._wants_parts: set[str] = set()
        self._reads_parts: set[str] = set()
        self._tool_role, self._arguments_as_text, self._needs_content = "tool", False, True
        self._tools_variable = "tools"
        question, answer = said("user", "?"), said("assistant", ".")
        self._probe_content("user", [], [])
        self._probe_content("system", [], [question])
        self._probe_content("assistant", [question], [question])
        calling = said("assistant", "", tool_calls=[probe_call("probe", {"probe_key": "probe_value"})])
        self._probe_calls([question, calling])
        before = [question, calling if self.shown([question, calling]) else answer]
        self._probe_tool_role(before)
        self._probe_content("tool", before, [], tool_call_id=_PROBE_ID)
        self.lists_tools = "probe_tool" in self.shown([question], tools=[PROBE_TOOL])
        if not self.lists_tools and "probe_tool" in self.shown([question], xml_tools=[PROBE_TOOL]):
            self.lists_tools, self._tools_variable = True, "xml_tools"  # SmolLM3's name for them
        result = said("tool", "probe_result", tool_call_id=_PROBE_ID)
        shown = self.shown([question, calling | {"content": "probe_text"}, result])
        self.text_follows_results = shown.find("probe_text") > shown.find("probe_result") >= 0
        shown = self.shown(
            [said("system", "probe_system"), question, said("assistant", "probe_reply"), question]
        )
        self.system_goes_last = shown.find("probe_system") > shown.find("probe_reply") >= 0

    def render(self, messages: Sequence[Message], **variables: Any) -> str:
        if variables.get("tools"):
            variables[self._tools_variable] = variables["tools"]
        return self.template.render([self._message(message) for message in messages], **variables)

    def shown(self, messages: Sequence[Message], **variables: Any) -> str:
        """What a probe renders as, or nothing if it is refused."""
        return self._try([self._message(message) for message in messages], **variables)

    def _try(self, messages: Sequence[Message], **variables: Any) -> str:
        for tools in (None, [PROBE_TOOL]):  # a template named tool_use may fail without any
            try:
                return self.template.render(messages, **{"tools": tools, **variables})
            except InvalidRequest:
                continue
        return ""

    def _message(self, message: Message) -> Message:
        role = message["role"]
        kind = "system" if role == "developer" else role
        shaped = {"role": self._tool_role if role == "tool" else role if role in self._keys else kind}
        if message["content"] is not None or self._needs_content or "tool_calls" not in message:
            shaped["content"] = self._content(kind, message)
        shaped |= {key: message[key] for key in ("name", "tool_call_id") if key in message}
        if "tool_calls" in message:
            shaped["tool_calls"] = [self._call(call) for call in message["tool_calls"]]
        if "reasoning_content" in message:
            keys = ["reasoning_content", "thinking", *self._keys & {"reasoning"}]
            shaped |= dict.fromkeys(keys, message["reasoning_content"])
        return shaped

    def _content(self, role: str, message: Message) -> Any:
        if role in self._reads_parts and isinstance(message["content"], list) and message["content"]:
            return message["content"]
        text = text_of(message)
        return [{"type": "text", "text": text}] if role in self._wants_parts else text

    def _call(self, call: dict[str, Any]) -> dict[str, Any]:
        function = call["function"] | ({"arguments": call["written"]} if self._arguments_as_text else {})
        return ({"id": call["id"]} if call["id"] else {}) | {"type": "function", "function": function}

    def _probe_content(self, role: str, before: list[Message], after: list[Message], **more: Any) -> None:
        def reads(content: Any, *texts: str) -> bool:
            probed = self._message(said(role, "", **more)) | {"content": content}
            shown = self._try([*map(self._message, before), probed, *map(self._message, after)])
            return all(text in shown for text in texts) and "probe_dump" not in shown

        one, two = ({"type": "text", "text": text, "probe_dump": 1} for text in ("probe_one", "probe_two"))
        if reads([one, two], "probe_one", "probe_two"):
            self._reads_parts.add(role)
        if not reads("probe_one", "probe_one") and reads([one], "probe_one"):
            self._wants_parts.add(role)

    def _probe_calls(self, chat: list[Message]) -> None:
        as_object = self.shown(chat)
        self._arguments_as_text = True
        as_text = self.shown(chat)
        # A template that expects text fails on a dict, or prints it as Python does.
        misread = "probe_value" not in as_object or "{'probe_key': " in as_object
        self._arguments_as_text = misread and chat[-1]["tool_calls"][0]["written"] in as_text
        self._needs_content = False
        self._needs_content = "probe_value" not in self.shown([chat[0], chat[1] | {"content": None}])

    def _probe_tool_role(self, before: list[Message]) -> None:
        # Granite 3.0 has another word for it, and passes over a role that it does not know.
        for role in _TOOL_ROLES:
            for content in ("probe_result", [{"type": "text", "text": "probe_result"}]):
                result = said(role, content, tool_call_id=_PROBE_ID)
                if "probe_result" in self._try([*map(self._message, before), result]):
                    self._tool_role = role
                    return


@functools.lru_cache(maxsize=16)
def shape_of(template: ChatTemplate) -> Shape:
    return Shape(template)
