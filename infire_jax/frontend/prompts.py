"""The three kinds of prompt, and the checks of them that hold for every model."""

import dataclasses
from collections.abc import Mapping
from typing import Any, TypeAlias

from infire_jax.errors import InvalidRequest
from infire_jax.frontend import values

# Many templates drop a message of any other role without a word.
ROLES = ("system", "user", "assistant", "tool")


@dataclasses.dataclass(frozen=True)
class Chat:
    messages: tuple[dict[str, str], ...]


Prompt: TypeAlias = str | tuple[int, ...] | Chat


def read_prompt(value: Any) -> Prompt:
    """Text or token ids."""
    value = values.plain(value)
    if isinstance(value, str):
        return values.text("the prompt", value)
    if not values.is_list(value):
        values.refuse("a prompt", "a string or a list of token ids", value)
    return tuple(values.token_id("the prompt", token) for token in value)


def read_chat(value: Any) -> Chat:
    if not values.is_list(value) or not value:
        values.refuse("a chat", 'a list of messages such as {"role": "user", "content": "Hello"}', value)
    return Chat(tuple(_read_message(f"message {index}", message) for index, message in enumerate(value)))


def _read_message(name: str, message: Any) -> dict[str, str]:
    if not isinstance(message, Mapping):
        values.refuse(name, "a dict with a role and a content", message)
    for key, value in message.items():
        if key not in ("role", "content") and value is not None:
            raise InvalidRequest(f"{name} has the key {key!r}; only role and content are supported")
    role = values.text(f"the role of {name}", message.get("role"))
    if role not in ROLES:
        values.refuse(f"the role of {name}", f"one of {', '.join(ROLES)}", role)
    return {"role": role, "content": values.text(f"the content of {name}", message.get("content"))}
