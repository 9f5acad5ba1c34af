"""`SamplingParams`, and the checks of it that hold for every model."""

import dataclasses
import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

from infire_jax.contracts.engine import MAX_TOP_LOGPROBS
from infire_jax.errors import InvalidRequest
from infire_jax.frontend import documents, values

MAX_SAMPLES = 128
MAX_STOP_STRINGS = 64
MAX_STOP_LENGTH = 256
MAX_STOP_TOKEN_IDS = 1024
MAX_BIASED_TOKENS = 1024
MAX_REGEX_LENGTH = 8192
MAX_CHOICES = 1024
MAX_CHOICE_LENGTH = 1024

CONSTRAINTS = ("json_schema", "json_object", "regex", "choices")


@dataclasses.dataclass(frozen=True, kw_only=True)
class SamplingParams:
    """How to continue a prompt. A bad value raises `InvalidRequest`.

    None means unset. The model's `generation_config.json` then decides, and failing that the default below.

    Attributes:
        max_tokens: The most new tokens; 0 only scores the prompt. Default: what the context has room for,
            but for a plain prompt at most 1,024.
        min_tokens: No stop token or stop string ends the reply within this many tokens. Default: 0.
        temperature: 0 always takes the likeliest token. Default: 1.
        top_p: Sample from the fewest likeliest tokens that hold this much probability. Default: 1.
        top_k: Sample from this many likeliest tokens; 0 and -1 mean all. Default: 0.
        min_p: Leave out tokens less likely than this fraction of the likeliest. Default: 0.
        seed: The same seed gives the same tokens. Default: a new one, which the result reports.
        n: How many samples to draw. Default: 1.
        stop: Strings that end the answer, and are left out of its text. They do not apply to thinking.
        stop_token_ids: Tokens that end the reply, beside the model's own.
        ignore_eos: Go on past the model's own stop tokens.
        repetition_penalty: Above 1, discourages the tokens of the prompt and the reply. Default: 1.
        presence_penalty: Taken from the logit of each token already in the reply. Default: 0.
        frequency_penalty: The same, for each time that it appeared. Default: 0.
        logit_bias: Added to the logits of the given token ids.
        logprobs: Report each new token's log-probability, and this many likeliest tokens.
        prompt_logprobs: The same for the prompt's tokens.
        json_schema: The reply is JSON that fits this JSON Schema, given as a dict or as JSON text.
        json_object: The reply is any JSON object.
        regex: The whole reply matches this regular expression.
        choices: The reply is one of these strings. Set at most one of these four.
        skip_special_tokens: False keeps the names of special tokens in the reply. Default: true.
        add_special_tokens: Put the tokenizer's BOS first. Default: for a text, but not for a chat.
        cache_salt: Requests share cached prefixes only if it is equal.
    """

    max_tokens: int | None = None
    min_tokens: int | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    seed: int | None = None
    n: int | None = None
    stop: str | Sequence[str] | None = None
    stop_token_ids: Collection[int] | None = None
    ignore_eos: bool | None = None
    repetition_penalty: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    logit_bias: Mapping[int, float] | None = None
    logprobs: int | None = None
    prompt_logprobs: int | None = None
    json_schema: Mapping[str, Any] | str | None = None
    json_object: bool | None = None
    regex: str | None = None
    choices: Sequence[str] | None = None
    skip_special_tokens: bool | None = None
    add_special_tokens: bool | None = None
    cache_salt: str | None = None

    def __post_init__(self) -> None:
        for name, value in given(self).items():
            with values.blaming(name):
                object.__setattr__(self, name, _CHECKS[name](name, value))
        if self.max_tokens is not None and (self.min_tokens or 0) > self.max_tokens:
            problem = f"min_tokens ({self.min_tokens}) is above max_tokens ({self.max_tokens})"
            raise InvalidRequest(problem, "min_tokens")
        if len(asked := constraint_fields(self)) > 1:
            raise InvalidRequest(f"{' and '.join(asked)} are both set; a reply has one structure", asked[1])


def given(params: SamplingParams) -> dict[str, Any]:
    """The fields that are set."""
    return {name: value for name, value in vars(params).items() if value is not None}


def constraint_fields(params: SamplingParams) -> list[str]:
    """The names of the constraint fields that are set."""
    return [name for name in CONSTRAINTS if getattr(params, name) not in (None, False)]


def _whole(least: int, most: int = values.INT32_MAX) -> Callable[[str, Any], int]:
    return functools.partial(values.whole_number, least=least, most=most)


def _number(least: float, most: float) -> Callable[[str, Any], float]:
    return functools.partial(values.number, least=least, most=most)


def _stop(name: str, value: Any) -> tuple[str, ...]:
    stops = [value] if isinstance(value, str) else value
    if not values.is_list(stops):
        values.refuse(name, "a string or a list of strings", value)
    values.at_most(name, len(stops), MAX_STOP_STRINGS, "strings")
    return tuple(filter(None, (values.text("a stop string", stop, MAX_STOP_LENGTH) for stop in stops)))


def _stop_token_ids(name: str, value: Any) -> tuple[int, ...]:
    ids = values.plain(value)
    if not values.is_list(ids) and not isinstance(ids, set | frozenset):
        values.refuse(name, "a list of token ids", value)
    values.at_most(name, len(ids), MAX_STOP_TOKEN_IDS, "ids")
    return tuple(values.token_id(name, token) for token in ids)


def _logit_bias(name: str, value: Any) -> dict[int, float]:
    if not isinstance(value, Mapping):
        values.refuse(name, "a dict from token ids to numbers", value)
    values.at_most(name, len(value), MAX_BIASED_TOKENS, "entries")
    return {
        values.token_id(name, token): values.number(f"{name}[{token}]", bias, -100, 100)
        for token, bias in value.items()
    }


def _json_schema(name: str, value: Any) -> str:
    schema = documents.parse(name, value) if isinstance(value, str) else documents.read(name, value)
    if not isinstance(schema, dict):
        values.refuse(name, 'a JSON Schema such as {"type": "object"}', value)
    return documents.write(schema)


def _choices(name: str, value: Any) -> tuple[str, ...]:
    if not values.is_list(value) or not value:
        values.refuse(name, "a list of one or more strings", value)
    values.at_most(name, len(value), MAX_CHOICES, "strings")
    return tuple(values.text(f"one of the {name}", choice, MAX_CHOICE_LENGTH) for choice in value)


# The bounds keep every logit finite in float32.
_CHECKS: dict[str, Callable[[str, Any], Any]] = {
    "max_tokens": _whole(0),
    "min_tokens": _whole(0),
    "temperature": _number(0, 3e38),
    "top_p": _number(0, 1),
    "top_k": _whole(-1),
    "min_p": _number(0, 1),
    "seed": _whole(0, 2**64 - 1),
    "n": _whole(1, MAX_SAMPLES),
    "stop": _stop,
    "stop_token_ids": _stop_token_ids,
    "ignore_eos": values.flag,
    "repetition_penalty": _number(1e-6, 1e6),
    "presence_penalty": _number(-2, 2),
    "frequency_penalty": _number(-2, 2),
    "logit_bias": _logit_bias,
    "logprobs": _whole(0, MAX_TOP_LOGPROBS),
    "prompt_logprobs": _whole(0, MAX_TOP_LOGPROBS),
    "json_schema": _json_schema,
    "json_object": values.flag,
    "regex": functools.partial(values.text, most=MAX_REGEX_LENGTH),
    "choices": _choices,
    "skip_special_tokens": values.flag,
    "add_special_tokens": values.flag,
    "cache_salt": values.text,
}
