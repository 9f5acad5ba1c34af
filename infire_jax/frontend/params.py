"""`SamplingParams`, and the checks of it that hold for every model."""

import dataclasses
import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

from infire_jax.engine.contract import MAX_TOP_LOGPROBS
from infire_jax.errors import InvalidRequest
from infire_jax.frontend import values

MAX_SAMPLES = 128
MAX_STOP_STRINGS = 64
MAX_STOP_LENGTH = 256
MAX_STOP_TOKEN_IDS = 1024
MAX_BIASED_TOKENS = 1024


@dataclasses.dataclass(frozen=True, kw_only=True)
class SamplingParams:
    """How to continue a prompt. A bad value raises `InvalidRequest`.

    None means unset. The model's `generation_config.json` then decides, and failing that the default below.

    Attributes:
        max_tokens: The most new tokens; 0 only scores the prompt. Default: 1,024, or what the context
            has room for.
        min_tokens: No stop token or stop string ends the reply within this many tokens. Default: 0.
        temperature: 0 always takes the likeliest token. Default: 1.
        top_p: Sample from the fewest likeliest tokens that hold this much probability. Default: 1.
        top_k: Sample from this many likeliest tokens; 0 and -1 mean all. Default: 0.
        min_p: Leave out tokens less likely than this fraction of the likeliest. Default: 0.
        seed: The same seed gives the same tokens. Default: a new one, which the result reports.
        n: How many samples to draw. Default: 1.
        stop: Strings that end the reply, and are left out of its text.
        stop_token_ids: Tokens that end the reply, beside the model's own.
        ignore_eos: Go on past the model's own stop tokens.
        repetition_penalty: Above 1, discourages the tokens of the prompt and the reply. Default: 1.
        presence_penalty: Taken from the logit of each token already in the reply. Default: 0.
        frequency_penalty: The same, for each time that it appeared. Default: 0.
        logit_bias: Added to the logits of the given token ids.
        logprobs: Report each new token's log-probability, and this many likeliest tokens.
        prompt_logprobs: The same for the prompt's tokens.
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

    def __post_init__(self) -> None:
        for name, value in given(self).items():
            object.__setattr__(self, name, _CHECKS[name](name, value))
        if self.max_tokens is not None and (self.min_tokens or 0) > self.max_tokens:
            raise InvalidRequest(f"min_tokens ({self.min_tokens}) is above max_tokens ({self.max_tokens})")


def given(params: SamplingParams) -> dict[str, Any]:
    """The fields that are set."""
    return {name: value for name, value in vars(params).items() if value is not None}


def _whole(least: int, most: int = values.INT32_MAX) -> Callable[[str, Any], int]:
    return functools.partial(values.whole_number, least=least, most=most)


def _number(least: float, most: float) -> Callable[[str, Any], float]:
    return functools.partial(values.number, least=least, most=most)


def _top_p(name: str, value: Any) -> float:
    if values.number(name, value, 0, 1) == 0:
        values.refuse(name, "above 0", value)
    return float(value)


def _flag(name: str, value: Any) -> bool:
    if not isinstance(values.plain(value), bool):
        values.refuse(name, "True or False", value)
    return bool(value)


def _stop(name: str, value: Any) -> tuple[str, ...]:
    stops = [value] if isinstance(value, str) else value
    if not values.is_list(stops):
        values.refuse(name, "a string or a list of strings", value)
    values.at_most(name, len(stops), MAX_STOP_STRINGS, "strings")
    checked = tuple(values.text("a stop string", stop) for stop in stops)
    if "" in checked:
        raise InvalidRequest("a stop string is empty")
    values.at_most("a stop string", max(map(len, checked), default=0), MAX_STOP_LENGTH, "characters")
    return checked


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


# The bounds keep every logit finite in float32.
_CHECKS: dict[str, Callable[[str, Any], Any]] = {
    "max_tokens": _whole(0),
    "min_tokens": _whole(0),
    "temperature": _number(0, 1e30),
    "top_p": _top_p,
    "top_k": _whole(-1),
    "min_p": _number(0, 1),
    "seed": _whole(0, 2**64 - 1),
    "n": _whole(1, MAX_SAMPLES),
    "stop": _stop,
    "stop_token_ids": _stop_token_ids,
    "ignore_eos": _flag,
    "repetition_penalty": _number(1e-6, 1e6),
    "presence_penalty": _number(-2, 2),
    "frequency_penalty": _number(-2, 2),
    "logit_bias": _logit_bias,
    "logprobs": _whole(0, MAX_TOP_LOGPROBS),
    "prompt_logprobs": _whole(0, MAX_TOP_LOGPROBS),
}
