"""A request's body as prompts and `SamplingParams`, with all the checks that need no model."""

import dataclasses
import json
from collections.abc import Mapping
from typing import Any

from infire_jax.contracts.engine import MAX_TOP_LOGPROBS
from infire_jax.errors import InvalidRequest
from infire_jax.frontend import values
from infire_jax.frontend.params import SamplingParams
from infire_jax.frontend.prompts import Prompt, read_chat, read_prompt
from infire_serve.openai import fields
from infire_serve.openai.constraints import read_constraint
from infire_serve.openai.errors import UnknownUrl

MAX_CHOICES = 2048  # prompts times n
COMPLETION_TOKENS = 16  # where a completion has no max_tokens, as at OpenAI and vLLM


@dataclasses.dataclass(frozen=True, kw_only=True)
class Ask:
    """What a request asks of the engine, and of the reply's form."""

    chat: bool
    prompts: tuple[Prompt, ...]
    params: SamplingParams
    default_max_tokens: int | None  # replaces the validator's default, where that is larger
    echo: bool
    prompt_logprobs: int | None  # as asked; `params` may have more, for the echo
    stream: bool
    final_usage: bool
    running_usage: bool
    token_ids: bool
    tokens_as_ids: bool
    reasoning: bool  # whether the reply has the model's thinking

    @property
    def repeats_prompt(self) -> bool:
        return self.echo or self.token_ids or self.prompt_logprobs is not None


def read_ask(url: str, sent: Mapping[str, Any]) -> Ask:
    if url not in fields.FIELDS:
        raise UnknownUrl(f"the url {url[:128]!r} is not served; use {' or '.join(fields.FIELDS)}", "url")
    body = {name: _whole_if_so(value) for name, value in sent.items() if value is not None}
    chat = url == fields.CHAT
    prompts = (_chat(body),) if chat else _prompts(body.get("prompt"))
    fields.FIELDS[url].check(body)
    echo, prompt_logprobs = _flag(body, "echo"), _ranks(body, "prompt_logprobs")
    params = _params(body, _chat_logprobs(body) if chat else _ranks(body, "logprobs"))
    if echo and params.logprobs is not None:
        params = dataclasses.replace(params, prompt_logprobs=max(params.logprobs, prompt_logprobs or 0))
    fields.refuse_unless("best_of", body.get("best_of"), params.n or 1, 1)
    with values.blaming("prompt"):
        values.at_most("the request", len(prompts) * (params.n or 1), MAX_CHOICES, "samples in all")
    options = body.get("stream_options", {})
    if not isinstance(options, Mapping):
        with values.blaming("stream_options"):
            values.refuse("stream_options", "an object", options)
    # An explicit null lifts the default, as at vLLM.
    unset = not chat and "max_tokens" not in sent and params.max_tokens is None
    return Ask(
        chat=chat,
        prompts=prompts,
        params=params,
        default_max_tokens=max(COMPLETION_TOKENS, params.min_tokens or 0) if unset else None,
        echo=echo,
        prompt_logprobs=prompt_logprobs,
        stream=_flag(body, "stream"),
        final_usage=_flag(options, "include_usage"),
        running_usage=_flag(options, "continuous_usage_stats"),
        token_ids=_flag(body, "return_token_ids"),
        tokens_as_ids=_flag(body, "return_tokens_as_token_ids"),
        reasoning="include_reasoning" not in body or _flag(body, "include_reasoning"),
    )


def spelling(param: str | None, body: Mapping[str, Any]) -> str | None:
    """The body's name for a field that the front end has blamed."""
    if param == "max_tokens" and body.get("max_completion_tokens") is not None:
        return "max_completion_tokens"
    if param == "prompt" and "prompt" not in body and "messages" in body:
        return "messages"
    if param in fields.CONSTRAINTS and param not in body:
        constraint = read_constraint({name: value for name, value in body.items() if value is not None})
        return constraint.spelling if constraint else param
    return param


def _whole_if_so(value: Any) -> Any:
    """A whole float as an int. To JSON, 16.0 is 16, and pandas writes it so where a column has gaps."""
    return int(value) if isinstance(value, float) and value.is_integer() and abs(value) < 2**53 else value


def _chat(body: Mapping[str, Any]) -> Prompt:
    return read_chat(body.get("messages"), **{name: body.get(name) for name in fields.CHAT_OPTIONS})


def _prompts(value: Any) -> tuple[Prompt, ...]:
    if not (isinstance(value, list) and value and isinstance(value[0], str | list)):
        return (read_prompt(value),)
    with values.blaming("prompt"):
        values.at_most("the request", len(value), MAX_CHOICES, "prompts")
    return tuple(map(read_prompt, value))


def _params(body: Mapping[str, Any], logprobs: int | None) -> SamplingParams:
    chosen = {name: body.get(name) for name in fields.SAMPLING}
    chosen.update(
        max_tokens=body.get("max_completion_tokens", chosen["max_tokens"]),
        seed=_seed(chosen["seed"]),
        logit_bias=_logit_bias(chosen["logit_bias"]),
        logprobs=logprobs,
        cache_salt=_cache_salt(body),
    )
    if constraint := read_constraint(body):
        chosen[constraint.name] = constraint.value
    return SamplingParams(**chosen)


def _cache_salt(body: Mapping[str, Any]) -> Any:
    # An application that names its users keeps them apart, with no salt of its own.
    if body.get("cache_salt", "") != "":
        return body["cache_salt"]
    names = [name for name in ("safety_identifier", "user") if body.get(name, "") != ""]
    return json.dumps({names[0]: body[names[0]]}) if names else None


def _seed(seed: Any) -> Any:
    # OpenAI's seeds have a sign, and to vLLM -1 means none.
    if values.is_whole_number(seed) and -(2**63) <= seed < 0:
        return None if seed == -1 else seed % 2**64
    return seed


def _logit_bias(biases: Any) -> Any:
    # JSON's keys are strings. Those that are no number stay, for the front end to refuse by name.
    if not isinstance(biases, Mapping):
        return biases
    return {int(key) if key.isdecimal() and len(key) < 20 else key: bias for key, bias in biases.items()}


def _chat_logprobs(body: Mapping[str, Any]) -> int | None:
    ranks = _ranks(body, "top_logprobs") or 0
    if _flag(body, "logprobs"):
        return ranks
    if ranks:
        raise InvalidRequest("top_logprobs needs logprobs to be true", "top_logprobs")
    return None


def _ranks(body: Mapping[str, Any], name: str) -> int | None:
    if body.get(name, False) is False:  # clients that serve both endpoints send the chat's "off" to each
        return None
    with values.blaming(name):
        return values.whole_number(name, body[name], 0, MAX_TOP_LOGPROBS)


def _flag(body: Mapping[str, Any], name: str) -> bool:
    with values.blaming(name):
        return body.get(name) is not None and values.flag(name, body[name])
