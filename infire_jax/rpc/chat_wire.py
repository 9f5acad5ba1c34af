"""Between a `Chat` and its `infire.v1` message, in both directions."""

from typing import Any

from infire_jax.errors import InvalidRequest
from infire_jax.frontend import documents, values
from infire_jax.frontend.prompts import MAX_MESSAGES, Chat, read_chat
from infire_jax.frontend.tools import MAX_TOOLS, WRAPPING
from infire_jax.rpc import inference_pb2 as pb


def pack_chat(chat: Chat) -> pb.Chat:
    packed = pb.Chat(
        messages=map(_pack_message, chat.messages),
        chat_template_kwargs=documents.write(chat.variables) if chat.variables else "",
    )
    if tools := chat.tools:
        packed.tools.extend(pb.Tool(function=documents.write(tool["function"])) for tool in tools.offered)
        packed.tool_choice, packed.required_tool = ("", tools.named) if tools.named else (tools.choice, "")
        packed.parallel_tool_calls = tools.parallel
    return packed


def unpack_chat(chat: pb.Chat) -> Chat:
    if chat.tool_choice and chat.required_tool:
        raise InvalidRequest("set tool_choice or required_tool, not both", "tool_choice")
    with values.blaming("messages"):
        values.at_most("the chat", len(chat.messages), MAX_MESSAGES, "messages")
    with values.blaming("tools"):
        values.at_most("tools", len(chat.tools), MAX_TOOLS, "functions")
        functions = [
            documents.parse(f"tool {index}", tool.function, WRAPPING) for index, tool in enumerate(chat.tools)
        ]
    with values.blaming("chat_template_kwargs"):
        variables = documents.parse("chat_template_kwargs", chat.chat_template_kwargs or "{}")
    named = {"type": "function", "function": {"name": chat.required_tool}}
    return read_chat(
        [_unpack_message(message) for message in chat.messages],
        [{"type": "function", "function": function} for function in functions],
        named if chat.required_tool else chat.tool_choice or None,
        chat.parallel_tool_calls if chat.HasField("parallel_tool_calls") else None,
        variables,
    )


def _pack_message(message: dict[str, Any]) -> pb.ChatMessage:
    calls = [
        pb.ToolCall(
            id=call["id"],
            name=call["function"]["name"],
            arguments=documents.write(call["function"]["arguments"]),
        )
        for call in message.get("tool_calls", ())
    ]
    fields: dict[str, Any] = message | {"tool_calls": calls}
    return pb.ChatMessage(**fields)


def _unpack_message(message: pb.ChatMessage) -> dict[str, Any]:
    return {
        "role": message.role,
        "content": message.content,
        "tool_calls": [
            {"id": call.id, "function": {"name": call.name, "arguments": call.arguments}}
            for call in message.tool_calls
        ],
        "tool_call_id": message.tool_call_id or None,
        "name": message.name or None,
    }
