"""Holds a reply in the harmony format to a grammar: free thinking if the model wants it, then one message.

The grammar is that of the answer's body, or of a whole call from its `<|channel|>` on.
"""

import copy
from collections.abc import Callable, Sequence

import numpy as np

from infire_jax.text.grammar.matcher import CompiledGrammar, GrammarMatcher
from infire_jax.text.thinking import spell
from infire_jax.text.tokenizer import Tokenizer


class ChannelGrammar:
    """The headers and masks that all samples share. `prefixes` gives the tokens with which a text begins."""

    def __init__(
        self,
        answer: CompiledGrammar,
        tokenizer: Tokenizer,
        symbols: Sequence[str],
        prefixes: Callable[[str], np.ndarray],
    ) -> None:
        self.answer, self.symbols, self.prefixes = answer, symbols, prefixes
        self.channel, self.end = tokenizer.added_ids["<|channel|>"], tokenizer.added_ids["<|end|>"]
        self.turn, self.analysis, self.final = (
            spell(tokenizer, text)
            for text in (
                "<|start|>assistant",
                "<|channel|>analysis<|message|>",
                "<|channel|>final<|message|>",
            )
        )
        first, channel = np.frombuffer(answer.first_mask, np.uint8), prefixes(symbols[self.channel])
        self.thinking_mask = (answer.others | first & answer.stops).tobytes()
        self.text_mask = first & ~channel
        self.call: GrammarMatcher | None = None  # after its `<|channel|>`
        if (first & channel).any():
            self.call = answer.start()
            self.call.advance([self.channel])


class ChannelMatcher:
    def __init__(self, grammar: ChannelGrammar) -> None:
        self._grammar = grammar
        self._header: str | None = grammar.turn  # so far; the prompt has begun it. None within a body
        self._may_think = True
        self._answer: GrammarMatcher | None = None
        self._expect_header()

    def advance(self, tokens: Sequence[int]) -> None:
        grammar = self._grammar
        for at, token in enumerate(tokens):
            if self._answer is None and self._header is None:  # thinking
                if token == grammar.end:
                    self._header = ""
                    self._expect_header()
                continue
            if self._header is not None and self._goes_on_with_header(token):
                continue
            assert self._answer is not None
            self._answer.advance(tokens[at:])
            self.allowed, self.complete = self._answer.allowed, self._answer.complete
            return

    def fork(self) -> "ChannelMatcher":
        other = copy.copy(self)
        other._answer = self._answer and self._answer.fork()
        return other

    def _headers(self) -> list[str]:
        grammar = self._grammar
        channels = [grammar.analysis] * self._may_think + [grammar.final] * bool(grammar.text_mask.any())
        return [grammar.turn + each for each in [*channels, grammar.symbols[grammar.channel]]]

    def _goes_on_with_header(self, token: int) -> bool:
        """Take a token of a header. It is false for one that begins a call, which the grammar follows."""
        grammar = self._grammar
        self._header = header = f"{self._header}{grammar.symbols[token]}"
        if header == grammar.turn + grammar.analysis:
            self._header, self._may_think, self.allowed = None, False, grammar.thinking_mask
        elif header == grammar.turn + grammar.final:
            self._header, self._answer = None, grammar.answer.start()
            self.allowed = grammar.text_mask.tobytes()
        elif any(each.startswith(header) for each in self._headers()):
            self._expect_header()
        else:
            self._header, self._answer = None, (grammar.call or grammar.answer.start()).fork()
            return False
        return True

    def _expect_header(self) -> None:
        grammar, header = self._grammar, self._header or ""
        mask = np.zeros_like(grammar.text_mask)
        for each in self._headers():
            if each.startswith(header):
                mask |= grammar.prefixes(each.removeprefix(header))
        if grammar.call and header.endswith(grammar.symbols[grammar.channel]):
            mask |= np.frombuffer(grammar.call.allowed, np.uint8)
        self.allowed, self.complete = (mask & grammar.answer.others).tobytes(), False
