"""Chat templates, rendered as transformers does. A template is a stranger's code, hence the sandbox."""

import datetime
import functools
import json
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

import jinja2
import jinja2.ext
import jinja2.nodes
import jinja2.parser
import jinja2.sandbox

from infire_jax.errors import InvalidRequest


class ChatTemplate:
    """Compiled on first use, so that a model with a broken template still serves plain prompts."""

    def __init__(self, source: str | None, named_tokens: Mapping[str, str]) -> None:
        self.source = source
        self._named_tokens = named_tokens

    def render(self, messages: Sequence[Mapping[str, Any]], **variables: Any) -> str:
        """The conversation as text, up to where the assistant's next turn begins."""
        if self.source is None:
            raise InvalidRequest(
                "this model has no chat template; send a plain prompt (`infire generate --raw`)"
            )
        variables = {"tools": None, "documents": None, "add_generation_prompt": True, **variables}
        try:
            return _compile(self.source).render(
                variables, messages=[dict(message) for message in messages], **self._named_tokens
            )
        except _Refusal as error:
            raise InvalidRequest(f"the model's chat template refuses these messages: {error}") from None
        except Exception as error:  # a template can raise whatever Python can
            raise InvalidRequest(f"the model's chat template failed: {error}") from error


class _Refusal(Exception):
    pass


class _GenerationTag(jinja2.ext.Extension):
    """`{% generation %}` marks the assistant's text for training, and renders as its body."""

    tags = {"generation"}  # noqa: RUF012 (Jinja declares it so)

    def parse(self, parser: jinja2.parser.Parser) -> jinja2.nodes.Node:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return jinja2.nodes.Scope(body, lineno=line)


def _refuse(message: str) -> NoReturn:
    raise _Refusal(message)


def _to_json(
    value: Any,
    ensure_ascii: bool = False,
    indent: Any = None,
    separators: Any = None,
    sort_keys: bool = False,
) -> str:
    """Jinja's own filter sorts keys and escapes HTML, which no model was trained on."""
    return json.dumps(
        value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )


def _strftime_now(pattern: str) -> str:
    return datetime.datetime.now().strftime(pattern)


@functools.lru_cache(maxsize=16)
def _compile(source: str) -> jinja2.Template:
    environment = jinja2.sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, jinja2.ext.loopcontrols]
    )
    environment.filters["tojson"] = _to_json
    return environment.from_string(source, {"raise_exception": _refuse, "strftime_now": _strftime_now})
