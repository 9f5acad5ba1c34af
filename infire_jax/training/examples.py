"""From a chat to the token ids to train on. The loss counts what the assistant writes, and nothing else."""

import dataclasses
import itertools
import operator
import reprlib
from collections.abc import Mapping, Sequence
from typing import Any

from infire_jax.errors import InvalidRequest
from infire_jax.frontend import values
from infire_jax.frontend.prompts import Chat, read_chat
from infire_jax.frontend.tokenizing import template_input
from infire_jax.text.tokenizer import Tokenizer


@dataclasses.dataclass(frozen=True)
class Example:
    ids: tuple[int, ...]
    scored: tuple[int, ...]  # the places of the assistant's tokens


Row = tuple[Example, ...]


@dataclasses.dataclass(frozen=True)
class ChatEncoder:
    tokenizer: Tokenizer
    stop_ids: frozenset[int]
    longest: int

    def encode(self, record: Mapping[str, Any]) -> Row:
        """Each reply follows the very prompt that an engine would build for it.

        Mostly a chat is then one example. It is several if the template rewrites earlier turns.
        """
        chat, replies = _read(record)
        examples: list[Example] = []
        for reply in replies:
            new = self._reply(chat, reply)
            if examples and new.ids[: min(len(examples[-1].ids), new.scored[0])] == examples[-1].ids:
                new = Example(new.ids, examples.pop().scored + new.scored)
            examples.append(new)
        if (length := max(len(each.ids) for each in examples)) > self.longest:
            raise InvalidRequest(f"it has {length} tokens, and max_model_len is {self.longest}")
        return tuple(examples)

    def _reply(self, chat: Chat, index: int) -> Example:
        def render(*last: dict[str, Any]) -> str:
            part = dataclasses.replace(chat, messages=(*chat.messages[:index], *last))
            given = template_input(self.tokenizer, part)
            return self.tokenizer.chat_template.render(**given, add_generation_prompt=not last)

        prompt, text = render(), render(chat.messages[index])
        if not text.startswith(prompt):  # as where a template moves the system message to the last turn
            blank = render({"role": "assistant", "content": "\0"})
            text = prompt + text[_agreed(text, blank) :]
        before, ids = (self.tokenizer.encode_rendered(each) for each in (prompt, text))
        # A token may span the boundary, and then belongs to the reply.
        start = max(_agreed(before, ids), 1)
        end = next((at + 1 for at in range(start, len(ids)) if ids[at] in self.stop_ids), len(ids))
        if end <= start:
            raise InvalidRequest(f"the model's chat template writes nothing for message {index}")
        return Example(tuple(ids[:end]), tuple(range(start, end)))


def _agreed(one: Sequence[Any], other: Sequence[Any]) -> int:
    """The length of their common start."""
    return sum(1 for _ in itertools.takewhile(bool, map(operator.eq, one, other)))


def _read(record: Mapping[str, Any]) -> tuple[Chat, list[int]]:
    """The chat, and which of its messages to learn. As at OpenAI, `"weight": 0` leaves a reply out."""
    if (messages := record.get("messages")) is None:
        raise InvalidRequest(f"it has no messages, only {reprlib.repr(list(record))}")
    weights = {}
    if values.is_list(messages := values.plain(messages)):
        messages = [dict(each) if isinstance(each, Mapping) else each for each in messages]
        weights = {at: each.pop("weight", None) for at, each in enumerate(messages) if isinstance(each, dict)}
    chat = read_chat(messages, record.get("tools"), chat_template_kwargs=record.get("chat_template_kwargs"))
    replies = [
        at for at, each in enumerate(chat.messages) if each["role"] == "assistant" and weights[at] != 0
    ]
    for at in replies:
        if weights[at] not in (None, 1):
            values.refuse(f"the weight of message {at}", "0 or 1", weights[at])
        if not (chat.messages[at]["content"].strip() or "tool_calls" in chat.messages[at]):
            raise InvalidRequest(f"message {at}, the assistant's, is empty")
    if not (replies := [at for at in replies if at]):  # an opening greeting answers nothing
        raise InvalidRequest("it has no reply of the assistant to learn from")
    return chat, replies
