"""Which bytes a vocabulary's pieces stand for, by the `decoder` of `tokenizer.json`.

The `tokenizers` library decodes only to text, in which half a character is already lost. With each
token's bytes in hand, streaming is plain incremental UTF-8.
"""

import dataclasses
import re
from typing import Any

from infire_jax.errors import CheckpointError

_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_UNPRINTABLE = sorted(set(range(256)) - set(_PRINTABLE))
# A byte-level vocabulary writes a printable byte as itself, and the others as U+0100 and on.
_BYTE_OF = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(0x100 + rank): byte for rank, byte in enumerate(_UNPRINTABLE)
}
_CHARACTER_OF = {byte: character for character, byte in _BYTE_OF.items()}
_BYTE_PIECE = re.compile(r"<0x([0-9A-Fa-f]{2})>")


@dataclasses.dataclass(frozen=True)
class Spelling:
    byte_level: bool = False
    byte_fallback: bool = False  # the piece "<0xE2>" is that byte
    replacements: tuple[tuple[str, str], ...] = ()
    drops_first_space: bool = False  # SentencePiece puts a space before a text, and takes it off again

    def to_bytes(self, piece: str) -> bytes:
        if self.byte_fallback and (match := _BYTE_PIECE.fullmatch(piece)):
            return bytes.fromhex(match[1])
        for old, new in self.replacements:
            piece = piece.replace(old, new)
        if self.byte_level and all(character in _BYTE_OF for character in piece):
            return bytes(_BYTE_OF[character] for character in piece)
        return piece.encode()


def to_piece(token: bytes) -> str:
    """How a byte-level vocabulary writes these bytes."""
    return token.decode("latin-1").translate(_CHARACTER_OF)


def read_spelling(decoder: dict[str, Any] | None, so_far: Spelling = Spelling()) -> Spelling:
    def replacing(old: str, new: str) -> Spelling:
        return dataclasses.replace(so_far, replacements=(*so_far.replacements, (old, new)))

    match decoder:
        case {"type": "Sequence", "decoders": steps}:
            for step in steps:
                so_far = read_spelling(step, so_far)
            return so_far
        case {"type": "ByteLevel"}:
            return dataclasses.replace(so_far, byte_level=True)
        case {"type": "ByteFallback"}:
            return dataclasses.replace(so_far, byte_fallback=True)
        case {"type": "Replace", "pattern": {"String": old}, "content": new}:
            return replacing(old, new)
        case {"type": "Metaspace", "replacement": old, "prepend_scheme": scheme}:
            return dataclasses.replace(replacing(old, " "), drops_first_space=scheme != "never")
        case {"type": "Strip", "content": " ", "start": 0 | 1 as start, "stop": 0}:
            return dataclasses.replace(so_far, drops_first_space=start == 1)
        case {"type": "Fuse"}:
            return so_far
    raise CheckpointError(f"tokenizer.json has a decoder that is not implemented: {decoder}")
