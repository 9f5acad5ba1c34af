"""A tokenizer as llguidance sees it: the same bytes for each token that the detokenizer writes."""

import threading
import weakref

import llguidance
import numpy as np

from infire_jax.text.tokenizer import Tokenizer

_SPECIAL = b"\xff"  # begins a token that no text matches; UTF-8 never has this byte
_LOOKED_AT = 256  # characters

_lock = threading.Lock()
_built: weakref.WeakKeyDictionary[Tokenizer, dict[int, llguidance.LLTokenizer]] = weakref.WeakKeyDictionary()


def vocabulary(tokenizer: Tokenizer, size: int) -> llguidance.LLTokenizer:
    """llguidance's vocabulary, built once. Its end token has the id `size`: stop ids differ by request."""
    with _lock:
        by_size = _built.setdefault(tokenizer, {})
        if size not in by_size:
            by_size[size] = llguidance.LLTokenizer(llguidance.TokenizerWrapper(_Pieces(tokenizer, size)))
        return by_size[size]


class _Pieces:
    bos_token_id = None

    def __init__(self, tokenizer: Tokenizer, size: int) -> None:
        self._tokenizer = weakref.proxy(tokenizer)  # or the entry in `_built` would keep its own key alive
        self.eos_token_id = size
        spelled = enumerate([*map(tokenizer.token_bytes, range(size)), b""])
        self.tokens = [
            data if data and _SPECIAL not in data else b"%s<%d>" % (_SPECIAL, token)
            for token, data in spelled
        ]
        single = {data[0]: token for token, data in enumerate(self.tokens) if len(data) == 1}
        self._bytes = np.array([single.get(byte, -1) for byte in range(256)])

    def __call__(self, data: bytes) -> list[int]:
        """Tokens that spell exactly a text which the grammar forces. The first ones are the usual ones.

        llguidance asks anew for each token and takes only the first, so a long text is not tokenized whole.
        """
        head = data.decode()[:_LOOKED_AT].encode()
        return self._usual(head) + self._bytewise(data[len(head) :])

    def _bytewise(self, data: bytes) -> list[int]:
        ids = self._bytes[np.frombuffer(data, np.uint8)]
        return list(ids[ids >= 0].tolist())

    def _usual(self, data: bytes) -> list[int]:
        for lead in ("", "\n"):  # SentencePiece puts a space first, which the line break takes up
            encoded = self._tokenizer.encode(lead + data.decode())
            ids = [
                token for token in encoded if token < self.eos_token_id and self._tokenizer.token_bytes(token)
            ]
            start, spelled = len(ids), 0
            while start and spelled < len(data):
                start -= 1
                spelled += len(self.tokens[ids[start]])
            if b"".join(self.tokens[token] for token in ids[start:]) == data:
                return ids[start:]
        return self._bytewise(data)  # the tokenizer normalises this text, or reads a special token in it
