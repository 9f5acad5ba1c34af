"""Where transformers does not use `tokenizer.json` as it is, because the settings name a class or a fix."""

from collections.abc import Mapping
from typing import Any

import tokenizers
from tokenizers import decoders, normalizers, pre_tokenizers

_SPACE = "▁"
_READ_AS_WRITTEN = ("mistral", "granitemoe", "kimi_k25")  # model types whose declared class is passed over
_SYMBOLS = r" ?[^\s\p{L}\p{N}]+"
_WHITESPACE = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_BEFORE_WORD = r"[^\r\n\p{L}\p{N}]?"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_QWEN_PATTERN = (
    rf"(?i:'s|'t|'re|'ve|'m|'ll|'d)|{_BEFORE_WORD}\p{{L}}+|\p{{N}}|{_SYMBOLS}[\r\n]*|{_WHITESPACE}"
)
_TEKKEN_PATTERN = (
    f"{_BEFORE_WORD}{_UPPER}*{_LOWER}+|{_BEFORE_WORD}{_UPPER}+{_LOWER}*"
    rf"|\p{{N}}|{_SYMBOLS}[\r\n/]*|{_WHITESPACE}"
)
_SMALLEST_TEKKEN = 100_001  # tokens; Mistral's smaller vocabularies are SentencePiece's


def apply_class(
    tokenizer: tokenizers.Tokenizer, settings: Mapping[str, Any], model: Mapping[str, Any]
) -> None:
    """Change a tokenizer as its class does. `settings` is tokenizer_config.json, and `model` config.json."""
    kind = model.get("model_type")
    name = str(settings.get("tokenizer_class") or model.get("tokenizer_class") or "").removesuffix("Fast")
    if kind == "qwen2" or (not name and kind in ("qwen3", "qwen3_moe")):
        name = "Qwen2Tokenizer"
    byte_level = tokenizer.decoder is not None and b'"ByteLevel"' in tokenizer.decoder.__getstate__()
    if kind not in _READ_AS_WRITTEN and isinstance(tokenizer.model, tokenizers.models.BPE):
        if name == "LlamaTokenizer" and not byte_level:
            _as_llama(tokenizer, settings)
        elif name == "Qwen2Tokenizer" and byte_level:
            tokenizer.normalizer = normalizers.NFC()
            _split_by(tokenizer, _QWEN_PATTERN, bool(settings.get("add_prefix_space")))
    # From version 5 on, transformers saves the mended pattern in the file itself.
    older = str(model.get("transformers_version") or "0").partition(".")[0] in ("0", "3", "4")
    large = tokenizer.get_vocab_size() >= _SMALLEST_TEKKEN
    if settings.get("fix_mistral_regex") and kind == "mistral" and older and large and byte_level:
        _mend_mistral_pattern(tokenizer)


def _as_llama(tokenizer: tokenizers.Tokenizer, settings: Mapping[str, Any]) -> None:
    # Older files put a space after every special token too, which is right only under `legacy`.
    prefix = settings.get("add_prefix_space") in (None, True)
    scheme = "never" if not prefix else "always" if settings.get("legacy") else "first"
    tokenizer.normalizer = None
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(_SPACE, scheme, split=False)
    steps = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    tokenizer.decoder = decoders.Sequence([*steps, decoders.Strip(" ", left=int(prefix))])
    # Normalized tokens were stored with the space that the old normalizer put before them.
    tokenizer.add_tokens(
        [token for token in tokenizer.get_added_tokens_decoder().values() if token.normalized]
    )


def _split_by(tokenizer: tokenizers.Tokenizer, pattern: str, add_prefix_space: bool) -> None:
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=add_prefix_space, use_regex=False)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([_split(pattern), to_bytes])


def _mend_mistral_pattern(tokenizer: tokenizers.Tokenizer) -> None:
    if isinstance(tokenizer.pre_tokenizer, pre_tokenizers.Sequence):
        tokenizer.pre_tokenizer[0] = _split(_TEKKEN_PATTERN)
    else:
        tokenizer.pre_tokenizer = pre_tokenizers.Sequence([_split(_TEKKEN_PATTERN), tokenizer.pre_tokenizer])


def _split(pattern: str) -> pre_tokenizers.Split:
    return pre_tokenizers.Split(tokenizers.Regex(pattern), "isolated")
