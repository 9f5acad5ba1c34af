"""Reads a reply's tokens as they come, into its thinking, its text and its calls."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from infire_jax.text.calls.parser import Call, CallParser
from infire_jax.text.channels import ChannelSplitter
from infire_jax.text.detokenizer import Detokenizer
from infire_jax.text.thinking import FIRST_SIGN, Splitter, Thinking, symbols_of
from infire_jax.text.tokenizer import Tokenizer

_RUNS = re.compile(r"[\x00-\xff]+|.")


class Piece(NamedTuple):
    reasoning: str
    text: str
    calls: Sequence[Call] = ()


class ReplyReader:
    """Splits a reply into thinking, text and calls. A call that is written while thinking stays thinking."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        answer: Detokenizer,
        thinking: Thinking | None = None,
        parser: CallParser | None = None,
        skip_special_tokens: bool = True,
    ) -> None:
        self._tokenizer, self._parser, self._skip_special = tokenizer, parser, skip_special_tokens
        self._answer, self._thought = answer, Detokenizer(tokenizer, verbatim=True)
        self._splitter = Splitter.of(thinking) if thinking and not thinking.channels else None
        self._channels = ChannelSplitter(tokenizer) if thinking and thinking.channels else None
        self._plain_answer = skip_special_tokens and parser is None
        self._plain = self._plain_answer and thinking is None  # all further tokens are simply text
        self._tokens = 0
        self.reasoning_tokens = 0  # with those of the marks

    def push(self, token: int) -> Piece:
        if self._plain:
            return Piece("", self._answer.push(token))
        thought, answer = "", symbols_of(self._tokenizer, token)
        self._tokens += 1
        if self._channels:
            thought, answer = self._channels.push(answer)
            self.reasoning_tokens = self._channels.thinking_tokens
        elif self._splitter:
            before = self._splitter.phase
            thought, answer = self._splitter.push(answer)
            if before not in ("gap", "answer") and (
                before != "start" or self._splitter.phase in ("thinking", "gap")
            ):
                self.reasoning_tokens = self._tokens
            self._plain = self._plain_answer and self._splitter.phase == "answer"
        text = self._decode(answer, self._answer, self._parser)
        return Piece(self._decode(thought, self._thought), self._parser.push(text) if self._parser else text)

    def finish(self) -> Piece:
        splitter = self._splitter or self._channels
        thought, answer = splitter.finish() if splitter else ("", "")
        reasoning = self._decode(thought, self._thought) + self._thought.flush()
        text = self._decode(answer, self._answer, self._parser) + self._answer.flush()
        if self._parser is None:
            return Piece(reasoning, text)
        text = self._parser.push(text)
        rest, calls = self._parser.finish()
        return Piece(reasoning, text + rest, calls)

    def _decode(self, symbols: str, detokenizer: Detokenizer, parser: CallParser | None = None) -> str:
        texts = []
        for run in _RUNS.findall(symbols):
            if (token := ord(run[0]) - FIRST_SIGN) < 0:
                texts.append(detokenizer.push_bytes(run.encode("latin-1")))
            elif parser and (sign := parser.sign(token)):
                texts.append(sign)
            elif not self._skip_special:
                texts.append(detokenizer.push_bytes((self._tokenizer.special_name(token) or "").encode()))
        return "".join(texts)
