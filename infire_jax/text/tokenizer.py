"""A checkpoint's tokenizer, from `tokenizer.json` or `tiktoken.model`. Safe to use from many threads."""

import functools
import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import tokenizers

from infire_jax.errors import CheckpointError
from infire_jax.text import tiktoken
from infire_jax.text.chat_template import ChatTemplate
from infire_jax.text.settings import TokenizerSettings, read_settings
from infire_jax.text.spelling import read_spelling


class Tokenizer:
    def __init__(self, folder: Path) -> None:
        settings = read_settings(folder)
        self._inner = _load(folder, settings)
        decoder = self._inner.decoder
        self.spelling = read_spelling(decoder and json.loads(decoder.__getstate__()))
        self.chat_template = ChatTemplate(settings.chat_template, settings.named_tokens)
        eos = settings.named_tokens.get("eos_token")
        self.eos_id: int | None = self._inner.token_to_id(eos) if eos else None
        added = self._inner.get_added_tokens_decoder()
        self.added_ids = {token.content: token_id for token_id, token in added.items()}  # special or not
        turn = self.added_ids.get(tiktoken.END_OF_TURN) if settings.code == tiktoken.KIMI else None
        self.stop_ids = frozenset(token_id for token_id in (self.eos_id, turn) if token_id is not None)
        self._special_ids = frozenset(token_id for token_id, token in added.items() if token.special)

    def encode(self, text: str) -> list[int]:
        """A plain prompt's ids, after the BOS if the model has one and the text does not bring its own."""
        encoding = self._encode(text, add_special_tokens=True)
        ids = encoding.ids
        doubled = encoding.special_tokens_mask[:2] == [1, 0] and ids[0] == ids[1]
        return ids[1:] if doubled else ids

    def encode_chat(self, messages: Sequence[Mapping[str, Any]], **variables: Any) -> list[int]:
        return self.encode_rendered(self.chat_template.render(messages, **variables))

    def encode_rendered(self, text: str) -> list[int]:
        """The template writes every special token, so the tokenizer adds none."""
        return self._encode(text, add_special_tokens=False).ids

    def token_bytes(self, token_id: int) -> bytes:
        """What a token adds to a reply: nothing if it is special, or only pads the embedding."""
        piece = None if token_id in self._special_ids else self._inner.id_to_token(token_id)
        return b"" if piece is None else self.spelling.to_bytes(piece)

    def special_name(self, token_id: int) -> str | None:
        """How a special token is written in a prompt; None for any other."""
        return self._inner.id_to_token(token_id) if token_id in self._special_ids else None

    @functools.cached_property
    def longest_token(self) -> int:
        """In characters."""
        return max(map(len, self._inner.get_vocab()))

    def _encode(self, text: str, add_special_tokens: bool) -> tokenizers.Encoding:
        # The batch call releases the GIL, so a long prompt does not hold up the engine's thread.
        return self._inner.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0]


def _load(folder: Path, settings: TokenizerSettings) -> tokenizers.Tokenizer:
    path = folder / "tokenizer.json"
    if not path.is_file() and (ranks := tiktoken.find(folder)):
        path, tokenizer = ranks, tiktoken.load(ranks, settings)
    else:
        tokenizer = _read(path)
    _add_tokens(tokenizer, settings, path.name)
    return tokenizer


def _read(path: Path) -> tokenizers.Tokenizer:
    if not path.is_file():
        raise CheckpointError(
            f"{path} is missing. If the model has a tokenizer in another format, write this file with "
            "transformers: AutoTokenizer.from_pretrained(FOLDER).save_pretrained(FOLDER)"
        )
    try:
        tokenizer = tokenizers.Tokenizer.from_file(str(path))
    except Exception as error:  # the library has no narrower type
        raise CheckpointError(f"{path} is damaged: {error}") from error
    # Left over from training in some checkpoints, these would cut or pad a prompt without a word.
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return tokenizer


def _add_tokens(tokenizer: tokenizers.Tokenizer, settings: TokenizerSettings, source: str) -> None:
    """Fine-tunes often declare their new tokens only in `tokenizer_config.json`."""
    declared = dict(sorted(settings.added_tokens.items()))
    known = tokenizer.get_added_tokens_decoder()
    tokenizer.add_tokens([token for token_id, token in declared.items() if known.get(token_id) != token])
    for token_id, token in declared.items():
        if tokenizer.token_to_id(token.content) != token_id:
            raise CheckpointError(
                f"tokenizer_config.json gives {token.content!r} the id {token_id}, "
                f"but by {source} it is {tokenizer.token_to_id(token.content)}"
            )
    added = {token.content for token in tokenizer.get_added_tokens_decoder().values()}
    special = [*settings.named_tokens.values(), *settings.unnamed_tokens]
    tokenizer.add_special_tokens([token for token in special if token and token not in added])
