"""Tokenizes a prompt, and refuses one that is far too long before that work is done."""

from typing import NamedTuple

from infire_jax.errors import ContextLengthExceeded
from infire_jax.frontend.prompts import Chat, Prompt
from infire_jax.text.chat.shape import Message, text_of
from infire_jax.text.chat.writer import Conversation
from infire_jax.text.thinking import Thinking, thinking_after
from infire_jax.text.tokenizer import Tokenizer

_BLOCK = 2**15  # characters that are counted at a time
_USUAL_TOKEN = 6  # characters; a text that would fit at this rate is simply tokenized


class Tokenized(NamedTuple):
    ids: tuple[int, ...]
    thinking: Thinking | None = None  # how the reply may think; a plain prompt's reply stays as it is


def tokenize(tokenizer: Tokenizer, prompt: Prompt, add_special_tokens: bool | None = None) -> Tokenized:
    """A prompt's ids. By default a text gets the tokenizer's BOS, and a chat what its template writes."""
    if isinstance(prompt, tuple):
        return Tokenized(prompt)
    if isinstance(prompt, str):
        return Tokenized(tuple(tokenizer.encode(prompt, add_special_tokens is not False)))
    rendered = tokenizer.render(chat := conversation(prompt))
    ids = tokenizer.encode_rendered(rendered)
    ids = tokenizer.with_special_tokens(ids) if add_special_tokens else ids
    return Tokenized(tuple(ids), thinking_after(tokenizer, chat, rendered.text))


def conversation(chat: Chat) -> Conversation:
    """The chat for the template. Under the tool_choice "none" it has no tools, so the model tries no call."""
    tools = chat.tools.offered if chat.tools and chat.tools.callable else ()
    return Conversation(
        chat.messages, tools, chat.variables, chat.add_generation_prompt, chat.continue_final_message
    )


def refuse_hopeless(tokenizer: Tokenizer, prompt: Prompt, max_model_len: int) -> None:
    """Refuse a prompt that is far too long, after about twice the context: megabytes would take seconds."""
    if isinstance(prompt, tuple):
        return
    size = len(prompt) if isinstance(prompt, str) else sum(map(_characters, prompt.messages))
    # Templates show only some of the earlier thinking, so that counts once it is rendered.
    messages = () if isinstance(prompt, str) else prompt.messages
    thinking = sum(len(message.get("reasoning_content", "")) for message in messages)
    if size + thinking <= max_model_len * _USUAL_TOKEN:
        return
    if size > max_model_len * tokenizer.longest_token or _overflows(tokenizer, prompt, max_model_len):
        raise ContextLengthExceeded(
            f"the prompt is too long: it has {size + thinking} characters, "
            f"and max_model_len is {max_model_len} tokens"
        )


def _characters(message: Message) -> int:
    return len(text_of(message)) + sum(len(str(call["function"])) for call in message.get("tool_calls", ()))


def _overflows(tokenizer: Tokenizer, prompt: str | Chat, max_model_len: int) -> bool:
    # A cut changes the count by a few tokens, which the factor of two more than allows for.
    if isinstance(prompt, Chat):
        text, stand_ins = tokenizer.render(conversation(prompt))
        prompt = stand_ins.restore(text)
    count = 0
    for end in range(_BLOCK, len(prompt), _BLOCK):
        count += len(tokenizer.encode(prompt[end - _BLOCK : end]))
        if count > 2 * max_model_len:
            return True
    return False
