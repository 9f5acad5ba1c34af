"""From a prompt to its token ids, and the refusal of one that is far too long before that work is done."""

from typing import Any

from infire_jax.errors import InvalidRequest
from infire_jax.frontend.prompts import Chat, Prompt
from infire_jax.text.calls.dialect import dialect_of
from infire_jax.text.tokenizer import Tokenizer

_BLOCK = 2**15  # characters that are counted at a time
_USUAL_TOKEN = 6  # characters; a text that would fit at this rate is simply tokenized


def tokenize(tokenizer: Tokenizer, prompt: Prompt) -> tuple[int, ...]:
    if isinstance(prompt, Chat):
        return tuple(tokenizer.encode_chat(**template_input(tokenizer, prompt)))
    return tuple(tokenizer.encode(prompt)) if isinstance(prompt, str) else prompt


def refuse_hopeless(tokenizer: Tokenizer, prompt: Prompt, max_model_len: int) -> None:
    """Tokenizing megabytes only to count them would take seconds. This takes about twice the context."""
    if isinstance(prompt, tuple):
        return
    size = len(prompt) if isinstance(prompt, str) else sum(map(_characters, prompt.messages))
    if size <= max_model_len * _USUAL_TOKEN:
        return
    if size > max_model_len * tokenizer.longest_token or _overflows(tokenizer, prompt, max_model_len):
        raise InvalidRequest(
            f"the prompt is too long: it has {size} characters, and max_model_len is {max_model_len} tokens"
        )


def _characters(message: dict[str, Any]) -> int:
    return len(message["content"]) + sum(len(str(call["function"])) for call in message.get("tool_calls", ()))


def _overflows(tokenizer: Tokenizer, prompt: str | Chat, max_model_len: int) -> bool:
    """A cut changes the count by a few tokens, which the factor of two more than allows for."""
    if isinstance(prompt, Chat):
        prompt = tokenizer.chat_template.render(**template_input(tokenizer, prompt))
    count = 0
    for end in range(_BLOCK, len(prompt), _BLOCK):
        count += len(tokenizer.encode(prompt[end - _BLOCK : end]))
        if count > 2 * max_model_len:
            return True
    return False


def template_input(tokenizer: Tokenizer, chat: Chat) -> dict[str, Any]:
    """Under the tool_choice "none" the model is not told of the tools, so that it tries no call."""
    tools = list(chat.tools.offered) if chat.tools and chat.tools.callable else []
    messages = list(chat.messages)
    if tools or any("tool_calls" in message for message in messages):
        messages = dialect_of(tokenizer.chat_template).adapt(messages, tools)
    return {**chat.variables, "messages": messages, "tools": tools or None}
