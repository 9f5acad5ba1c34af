"""Whether one model can draft for another."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

from infire_jax.errors import ConfigError, InfireError


@contextlib.contextmanager
def naming_the_draft(name: str) -> Iterator[None]:
    """Name the draft model in an error, since there are two models."""
    try:
        yield
    except InfireError as error:
        error.args = (f"the draft model {name}: {error}",)
        raise


def check_vocabulary(model: str, folder: Path, size: int, draft_folder: Path, draft_size: int) -> None:
    """Refuse a draft model whose ids spell differently. Sizes may differ, since families pad differently."""
    from infire_jax.text.tokenizer import Tokenizer  # an engine that takes only ids needs no tokenizers

    ours, theirs = Tokenizer(folder), Tokenizer(draft_folder)
    for token in range(max(size, draft_size)):
        expected = ours.token_bytes(token) if token < size else b""
        found = theirs.token_bytes(token) if token < draft_size else b""
        if found != expected:
            raise ConfigError(
                f"its vocabulary is not that of {model}: token {token} is {shown(found)},"
                f" not {shown(expected)}; choose a model with the same tokenizer"
            )


def shown(spelling: bytes) -> str:
    return repr(spelling.decode(errors="backslashreplace")) if spelling else "without text"
