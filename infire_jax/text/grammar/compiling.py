"""Runs llguidance within limits on its work, and puts its errors into plain words."""

import re
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import llguidance
import numpy as np

from infire_jax.errors import InvalidRequest

MAX_FORCED_BYTES = 2**14  # in a row; all of them are tokenized again for each token

# They bound the work on a grammar and on each token. Errors that are not verbose leave out the reply's text.
_LIMITS = llguidance.LLParserLimits(verbose_errors=False)
_LONGEST_REASON = 400
# The compiler recurses along `$ref`s, and an overflow ends the process. The largest schema takes a third.
_STACK_BYTES = 2**28
_stack_lock = threading.Lock()


class Next(NamedTuple):
    """What may follow a reply so far, whatever the request's stop tokens."""

    mask: np.ndarray  # a bit for each token
    whole: bool  # the reply may end here


class Compiled(NamedTuple):
    """A grammar before its first token. Threads share it, so `matcher` is only ever copied."""

    matcher: llguidance.LLMatcher
    first: Next
    vocab_size: int
    approximate_bytes: int


def compile_source(source: str, tokens: llguidance.LLTokenizer, vocab_size: int) -> Compiled:
    with ThreadPoolExecutor(1, "grammar") as thread:
        with _stack_lock:  # the size is the process's, and is read as the thread starts
            usual = threading.stack_size(_STACK_BYTES)
            try:
                compiled = thread.submit(_compile, source, tokens, vocab_size)
            finally:
                threading.stack_size(usual)
        return compiled.result()


def next_of(matcher: llguidance.LLMatcher, vocab_size: int) -> Next:
    whole = matcher.is_accepting()
    mask = np.frombuffer(matcher.compute_bitmask(), np.uint8)[: -(-vocab_size // 8)]
    if matcher.is_error():
        raise _refusal(matcher.get_error())
    if len(matcher.compute_ff_bytes()) > MAX_FORCED_BYTES:
        raise InvalidRequest(f"the structure dictates more than {MAX_FORCED_BYTES} bytes in a row")
    return Next(mask, whole)


def _compile(source: str, tokens: llguidance.LLTokenizer, vocab_size: int) -> Compiled:
    began = time.thread_time()
    matcher = llguidance.LLMatcher(tokens, source, log_level=0, limits=_LIMITS)
    problems = [matcher.get_error()] if matcher.is_error() else matcher.get_grammar_warnings()
    if problems:
        raise _refusal(problems[0])
    first = next_of(matcher, vocab_size)
    # llguidance does not tell its size. A short source can make a large grammar, but not in a short time.
    size = 2**17 + 16 * len(source) + int(2**27 * (time.thread_time() - began))
    return Compiled(matcher, first, vocab_size, size)


def _refusal(error: str) -> InvalidRequest:
    """llguidance's error as a refusal, without advice on options or lines that the caller never saw."""
    reason = re.split(r"\n\s*\d+ \| |<non-verbose/>|\. Enable '", error)[0]
    reason = re.sub(r"at \d+\(\d+\): |failed to compile JSON schema: ", "", reason)
    reason = reason.replace("NoExtensionBias", "no text fits it").replace(
        "Unimplemented keys", "unsupported keywords"
    )
    return InvalidRequest(f"the structure cannot be enforced: {' '.join(reason.split())[:_LONGEST_REASON]}")
