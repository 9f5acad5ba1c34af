"""Kimi's `tiktoken.model` as an ordinary tokenizer.

The file holds only tokens and their ranks. How a text is split before they apply is in the model's own
code, which is never run, so a file is read only if `tokenizer_config.json` names code that is known here.
"""

import base64
from pathlib import Path

import tokenizers
from tokenizers import decoders, models, pre_tokenizers

from infire_jax.checkpoint.files import File, read_file
from infire_jax.errors import CheckpointError
from infire_jax.text.settings import TokenizerSettings
from infire_jax.text.spelling import to_piece

KIMI = "tokenization_kimi.TikTokenTokenizer"
END_OF_TURN = "<|im_end|>"  # neither the tokenizer's EOS nor that of config.json
RESERVED_IDS = 256  # follow the ranks, whether the configuration names them or not

_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
_BEFORE, _AFTER = r"[^\r\n\p{L}\p{N}]?", r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
_PATTERN = (
    r"\p{Han}+"
    f"|{_BEFORE}{_UPPER}*{_LOWER}+{_AFTER}|{_BEFORE}{_UPPER}+{_LOWER}*{_AFTER}"
    r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)


def find(folder: Path) -> Path | None:
    paths = [folder / "tiktoken.model", *sorted(folder.glob("*.tiktoken"))]
    return next((path for path in paths if path.is_file()), None)


def load(path: Path, settings: TokenizerSettings) -> tokenizers.Tokenizer:
    if settings.code != KIMI:
        raise CheckpointError(
            f"{path} does not say how text is split, and tokenizer_config.json names "
            f"{settings.code or 'no tokenizer class'}. The only tiktoken tokenizer that is implemented is "
            f"{KIMI}; for any other, add a tokenizer.json"
        )
    ranks = _read_ranks(path)
    if (first := min(settings.added_tokens, default=len(ranks))) != len(ranks):  # as in a file cut short
        raise CheckpointError(
            f"{path} has {len(ranks)} tokens, but tokenizer_config.json goes on from {first}"
        )
    # tiktoken joins any two neighbours that make a token, lowest rank first. Only one of a token's cuts can
    # ever come about, so their order does not matter. It takes a piece that is a token whole.
    merges = [
        (piece[:cut], piece[cut:])
        for piece in ranks
        for cut in range(1, len(piece))
        if piece[:cut] in ranks and piece[cut:] in ranks
    ]
    tokenizer = tokenizers.Tokenizer(models.BPE(ranks, merges, ignore_merges=True))
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(tokenizers.Regex(_PATTERN), "isolated"),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_tokens(
        [
            settings.added_tokens.get(i) or tokenizers.AddedToken(f"<|reserved_token_{i}|>", special=True)
            for i in range(len(ranks), len(ranks) + RESERVED_IDS)
        ]
    )
    return tokenizer


def _read_ranks(path: Path) -> dict[str, int]:
    """Byte-level pieces, in the order of their ranks."""
    with File(path) as file:
        file.refuse_lfs_pointer()
    entries = []
    for number, line in enumerate(read_file(path).splitlines(), 1):
        try:
            if line:
                token, rank = line.split()
                entries.append((int(rank), to_piece(base64.b64decode(token, validate=True))))
        except ValueError:
            raise CheckpointError(f"{path} is damaged: line {number} is not a token and a rank") from None
    ranks = {piece: rank for rank, piece in sorted(entries)}
    if list(ranks.values()) != list(range(len(entries))):
        raise CheckpointError(f"{path} is damaged: a rank is missing, or a token or a rank comes twice")
    if absent := [byte for byte in range(256) if to_piece(bytes([byte])) not in ranks]:
        raise CheckpointError(f"{path} is damaged: it has no token for the byte {absent[0]:#04x}")
    return ranks
