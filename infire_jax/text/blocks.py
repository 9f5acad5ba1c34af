"""Tokenizes a long text block by block, with the ids that it would get whole.

The `tokenizers` library takes over 300 bytes of memory for each byte of a text. A block ends where a word
does, and only where the text on both sides shows that the cut changes no token. Each is tokenized after some
of the text before it, so that it is not taken for the start of a text.
"""

import itertools
import re
from collections.abc import Callable, Iterator
from typing import TypeAlias

import tokenizers

from infire_jax.errors import InvalidRequest

MAX_UNBROKEN_BYTES = 2**20  # of text with no place to cut it

_BLOCK, _CONTEXT = 2**16, 2**10  # characters
_WORD_END = re.compile(r"\S(?=\s)|[>\]](?=[<\[])|[^\W_](?=[!-/:-@\[-^`{-~\u3001\u3002\uff01\uff0c\uff1f])")

_Encode: TypeAlias = Callable[[str], tokenizers.Encoding]


def encode_ids(tokenizer: tokenizers.Tokenizer, text: str) -> list[int]:
    # The batch calls release the GIL, so a long prompt does not hold up the engine's thread.
    def encode(part: str) -> tokenizers.Encoding:
        return tokenizer.encode_batch_fast([part], add_special_tokens=False)[0]

    if len(text) <= _BLOCK:
        return list(encode(text).ids)
    shared: dict[int, int] = {}  # one object for each id, where each token's own would take 32 bytes
    blocks = (encoding.ids[skipped:] for encoding, skipped, _ in _blocks(encode, text))
    return list(itertools.chain.from_iterable(map(shared.setdefault, ids, ids) for ids in blocks))


def encode_spans(tokenizer: tokenizers.Tokenizer, text: str) -> Iterator[tuple[int, int, int]]:
    """Each token's id, and where in the text it begins and ends."""

    def encode(part: str) -> tokenizers.Encoding:
        return tokenizer.encode_batch([part], add_special_tokens=False)[0]

    shared: dict[int, int] = {}
    for encoding, skipped, origin in _blocks(encode, text):
        for token, (begin, end) in zip(encoding.ids[skipped:], encoding.offsets[skipped:], strict=True):
            yield shared.setdefault(token, token), origin + begin, origin + end


def _blocks(encode: _Encode, text: str) -> Iterator[tuple[tokenizers.Encoding, int, int]]:
    """Each block's encoding, how many of its tokens are of the text before it, and where it begins."""

    def check(begin: int, end: int) -> None:
        most = MAX_UNBROKEN_BYTES + 4 * (_BLOCK + 2 * _CONTEXT)
        if end - begin > most or len(text[begin:end].encode()) > most:
            raise _unbroken()

    def part(begin: int, end: int) -> tokenizers.Encoding:
        check(begin, end)
        return encode(text[begin:end])

    origin, lead, cut = 0, list[int](), _word_end(text, _BLOCK)
    for attempt in itertools.count(1):
        check(origin, cut)
        following = _word_end(text, cut + _CONTEXT)
        next_lead = part(cut - _CONTEXT, cut).ids if cut < len(text) else []
        if next_lead and part(cut - _CONTEXT, following).ids[: len(next_lead)] != next_lead:
            # A token reaches across. Trying each word's end in turn would be slow, so most are passed over.
            cut = _word_end(text, cut) if attempt % 4 else following
            continue
        ids = (encoding := encode(text[origin:cut])).ids
        if next_lead and ids[-1:] != next_lead[-1:]:  # it depends on text further back
            cut = _word_end(text, cut + _BLOCK)
            continue
        if ids[: len(lead)] != lead:
            raise _unbroken()
        yield encoding, len(lead), origin
        if cut == len(text):
            return
        origin, lead, cut = cut - _CONTEXT, next_lead, _word_end(text, cut + _BLOCK)


def _word_end(text: str, start: int) -> int:
    found = _WORD_END.search(text, start)
    return found.end() if found else len(text)


def _unbroken() -> InvalidRequest:
    return InvalidRequest(
        f"the text has more than {MAX_UNBROKEN_BYTES} bytes in a row without the end of a word"
    )
