"""The `Grammar` and `Matcher` of the engine's contract."""

import re
import threading
from collections.abc import Collection, Sequence
from concurrent.futures import ThreadPoolExecutor

import llguidance
import numpy as np

from infire_jax.errors import InvalidRequest
from infire_jax.text.grammar.vocabulary import vocabulary
from infire_jax.text.tokenizer import Tokenizer

MAX_FORCED_BYTES = 2**14  # in a row; all of them are tokenized again for each token

# They bound the work on a grammar and on each token. Errors that are not verbose leave out the reply's text.
_LIMITS = llguidance.LLParserLimits(verbose_errors=False)
_LONGEST_REASON = 400
# The compiler recurses along `$ref`s, and an overflow ends the process. The largest schema takes a third.
_STACK_BYTES = 2**28
_stack_lock = threading.Lock()


class CompiledGrammar:
    """An llguidance grammar.

    Compiling finds the first mask too, and refuses a grammar with no way to begin.
    """

    def __init__(self, source: str, tokenizer: Tokenizer, vocab_size: int, stop_ids: Collection[int]) -> None:
        self.source, self._tokenizer = source, tokenizer  # the vocabulary calls back into it
        ids = np.arange(vocab_size)
        is_stop = np.isin(ids, list(stop_ids))
        self.stops, self.others = (np.packbits(bits, bitorder="little") for bits in (is_stop, ~is_stop))
        inner = _compile(vocabulary(tokenizer, vocab_size), source)
        problems = [inner.get_error()] if inner.is_error() else inner.get_grammar_warnings()
        if problems:
            raise _refusal(problems[0])
        self._first = inner
        self._first_mask, only_empty = self.next_tokens(inner)
        if only_empty:
            raise InvalidRequest("the structure allows nothing but an empty reply")

    def start(self) -> "GrammarMatcher":
        return GrammarMatcher(self, self._first.deep_copy(), self._first_mask)

    def next_tokens(self, inner: llguidance.LLMatcher) -> tuple[bytes, bool]:
        """The mask, and whether it has nothing but stops. Those are allowed only where the reply is whole."""
        whole = inner.is_accepting()
        mask = np.frombuffer(inner.compute_bitmask(), np.uint8)[: len(self.others)] & self.others
        if inner.is_error():
            raise _refusal(inner.get_error())
        if len(inner.compute_ff_bytes()) > MAX_FORCED_BYTES:
            raise InvalidRequest(f"the structure dictates more than {MAX_FORCED_BYTES} bytes in a row")
        if not whole and not mask.any():
            raise InvalidRequest("the structure can only go on with a token that is one of the stop tokens")
        return (mask | self.stops if whole else mask).tobytes(), not mask.any()


class GrammarMatcher:
    def __init__(self, grammar: CompiledGrammar, inner: llguidance.LLMatcher, allowed: bytes) -> None:
        self._grammar, self._inner = grammar, inner
        self.allowed, self.complete = allowed, False

    def advance(self, tokens: Sequence[int]) -> None:
        self._inner.consume_tokens(list(tokens))  # a failure stays, for `next_tokens` to find
        self.allowed, self.complete = self._grammar.next_tokens(self._inner)

    def fork(self) -> "GrammarMatcher":
        other = GrammarMatcher(self._grammar, self._inner.deep_copy(), self.allowed)
        other.complete = self.complete
        return other


def _compile(tokens: llguidance.LLTokenizer, source: str) -> llguidance.LLMatcher:
    with ThreadPoolExecutor(1, "grammar") as thread:
        with _stack_lock:  # the size is the process's, and is read as the thread starts
            usual = threading.stack_size(_STACK_BYTES)
            try:
                compiled = thread.submit(llguidance.LLMatcher, tokens, source, log_level=0, limits=_LIMITS)
            finally:
                threading.stack_size(usual)
        return compiled.result()


def _refusal(error: str) -> InvalidRequest:
    """llguidance's error as a refusal, without advice on options or lines that the caller never saw."""
    reason = re.split(r"\n\s*\d+ \| |<non-verbose/>|\. Enable '", error)[0]
    reason = re.sub(r"at \d+\(\d+\): |failed to compile JSON schema: ", "", reason)
    reason = reason.replace("NoExtensionBias", "no text fits it").replace(
        "Unimplemented keys", "unsupported keywords"
    )
    return InvalidRequest(f"the structure cannot be enforced: {' '.join(reason.split())[:_LONGEST_REASON]}")
