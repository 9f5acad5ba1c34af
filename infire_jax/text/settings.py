"""What a checkpoint says about its tokenizer outside `tokenizer.json`, in each published spelling."""

import dataclasses
from pathlib import Path
from typing import Any

import tokenizers

from infire_jax.checkpoint import read_json
from infire_jax.checkpoint.files import TEMPLATES
from infire_jax.errors import CheckpointError

TEMPLATE_FILES = {
    "chat_template.jinja": "default",
    f"{TEMPLATES}/default.jinja": "default",
    f"{TEMPLATES}/tool_use.jinja": "tool_use",
}


@dataclasses.dataclass(frozen=True)
class TokenizerSettings:
    named_tokens: dict[str, str]  # such as {"bos_token": "<s>"}; a chat template sees them as variables
    unnamed_tokens: tuple[str, ...]  # the other special tokens
    added_tokens: dict[int, tokenizers.AddedToken]
    chat_templates: dict[str, str]  # by name; a single one is "default"
    control_tokens: tuple[str, ...]  # further ones that only a template may write
    code: str | None  # the class that transformers would run, with its module if that is the model's own
    config: dict[str, Any]  # all of tokenizer_config.json


def read_optional(path: Path) -> dict[str, Any]:
    return read_json(path) if path.is_file() else {}


def read_settings(folder: Path) -> TokenizerSettings:
    config = read_optional(folder / "tokenizer_config.json")
    older = read_optional(folder / "special_tokens_map.json")
    # As in transformers, the older file wins only over a configuration of its own age.
    tokens = older | config if "added_tokens_decoder" in config else config | older
    try:
        added = config.get("added_tokens_decoder") or {}
        extra = tokens.get("extra_special_tokens") or []
        named = tokens | extra if isinstance(extra, dict) else tokens
        unnamed = [*(tokens.get("additional_special_tokens") or []), *(extra if type(extra) is list else [])]
        return TokenizerSettings(
            named_tokens={
                name: _content(token)
                for name, token in named.items()
                if name.endswith("_token") and isinstance(token, str | dict)
            },
            unnamed_tokens=tuple(map(_content, unnamed)),
            added_tokens={int(key): _added_token(token) for key, token in added.items()},
            chat_templates=_chat_templates(folder, config),
            control_tokens=tuple(map(_content, config.get("chat_control_tokens") or ())),
            code=_code(config),
            config=config,
        )
    except (AttributeError, KeyError, OSError, TypeError, ValueError) as error:
        raise CheckpointError(f"the tokenizer's settings in {folder} are damaged: {error!r}") from error


def _content(token: str | dict[str, Any]) -> str:
    return token if isinstance(token, str) else token["content"]


def _added_token(token: dict[str, Any]) -> tokenizers.AddedToken:
    flags = ("single_word", "lstrip", "rstrip", "normalized", "special")
    return tokenizers.AddedToken(token["content"], **{flag: token[flag] for flag in flags if flag in token})


def _code(config: dict[str, Any]) -> str | None:
    classes = config.get("auto_map")
    classes = classes.get("AutoTokenizer") if isinstance(classes, dict) else classes
    names = [*(classes if isinstance(classes, list) else [classes]), config.get("tokenizer_class")]
    # A fine-tune may point at its base model's code, as in "owner/name--module.Class".
    return next((name.rpartition("--")[2] for name in names if isinstance(name, str)), None)


def _chat_templates(folder: Path, config: dict[str, Any]) -> dict[str, str]:
    """The chat templates. Files of their own replace all that the configuration has."""
    files = {
        name: folder / file for file, name in reversed(TEMPLATE_FILES.items()) if (folder / file).is_file()
    }
    if files:
        return {name: path.read_text(encoding="utf-8") for name, path in files.items()}
    found = config.get("chat_template") or read_optional(folder / "chat_template.json").get("chat_template")
    if isinstance(found, list):
        found = {entry["name"]: entry["template"] for entry in found}
    templates = found if isinstance(found, dict) else {"default": found} if found else {}
    if not all(isinstance(source, str) for source in templates.values()):
        raise TypeError("a chat template is not a string")
    return templates
