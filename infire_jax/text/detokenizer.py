"""Token ids to text, one token at a time."""

import codecs
from collections.abc import Sequence

from infire_jax.text.tokenizer import Tokenizer


class Detokenizer:
    """Turns tokens into whole characters. Bytes that can never form one become U+FFFD."""

    def __init__(self, tokenizer: Tokenizer, prompt_ids: Sequence[int] = (), verbatim: bool = False) -> None:
        # `verbatim` keeps a first space whatever the prompt, as a grammar has counted on it.
        self._tokenizer = tokenizer
        self._utf8 = codecs.getincrementaldecoder("utf-8")(errors="replace")
        # After a prompt with any text, a leading space is a real one: "is" + " Paris".
        self._drop_space = tokenizer.spelling.drops_first_space and not (
            verbatim or any(map(tokenizer.token_bytes, prompt_ids))
        )

    def push(self, token_id: int) -> str:
        return self.push_bytes(self._tokenizer.token_bytes(token_id))

    def push_bytes(self, data: bytes) -> str:
        if data and self._drop_space:
            data, self._drop_space = data.removeprefix(b" "), False
        return self._utf8.decode(data)

    def flush(self) -> str:
        """What is left of a character that the reply's end cut short."""
        return self._utf8.decode(b"", final=True)
