"""Reads a reply in gpt-oss's harmony format, where thinking, answer and calls are messages on channels.

A message is a header, `<|message|>`, a body and `<|end|>`. Like `thinking.Splitter`, this works on symbols.
"""

import re

from infire_jax.text.calls.formats import CALL_HEADER
from infire_jax.text.thinking import spell, symbols_of
from infire_jax.text.tokenizer import Tokenizer

_RECIPIENT = re.compile(r"to=([\w.-]+)", re.ASCII)


class ChannelSplitter:
    """Takes one token at a time. A call goes to the answer, under the one header that its parser knows."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._start, self._channel, self._message, self._end = (
            symbols_of(tokenizer, tokenizer.added_ids[f"<|{name}|>"])
            for name in ("start", "channel", "message", "end")
        )
        self._header: list[str] | None = []  # None within a body
        self._kind, self._kinds = "", set[str]()  # of this message, and of all so far
        self.thinking_tokens = 0  # of the messages of thinking, with their headers

    def push(self, symbols: str) -> tuple[str, str]:
        """What a token adds to the thinking, and what to the answer."""
        if self._header is None:
            self.thinking_tokens += self._kind == "thinking"
            self._header = [] if symbols == self._end else None
            return self._routed("" if symbols == self._end else symbols)
        self._header.append(symbols)
        if symbols != self._message:
            return "", ""
        tokens, header, self._header = len(self._header), "".join(self._header), None
        if recipient := _RECIPIENT.search(header):
            self._kind = "call"
            return "", spell(self._tokenizer, CALL_HEADER.format(recipient=recipient[1]))
        self._kind = "thinking" if f"{self._channel}analysis" in header else "text"
        self.thinking_tokens += tokens * (self._kind == "thinking")
        again = self._kind in self._kinds
        self._kinds.add(self._kind)
        return self._routed("\n\n" * again)

    def finish(self) -> tuple[str, str]:
        """A header that was cut short is dropped, but a reply that has no header at all is text."""
        held = "".join(self._header or ())
        is_header = self._start in held or self._channel in held or held.startswith(" to=")
        return "", "" if is_header else held

    def _routed(self, symbols: str) -> tuple[str, str]:
        return (symbols, "") if self._kind == "thinking" else ("", symbols)
