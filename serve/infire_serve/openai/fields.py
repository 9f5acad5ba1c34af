"""Every field that a body may have, and what becomes of it. None that would change the answer is ignored."""

import dataclasses
import difflib
import reprlib
from collections.abc import Mapping
from typing import Any

from infire_jax.errors import InvalidRequest
from infire_jax.frontend.blocking import ChatOptions
from infire_jax.frontend.params import CONSTRAINTS, SamplingParams

COMPLETIONS = "/v1/completions"
CHAT = "/v1/chat/completions"

SAMPLING = tuple(field.name for field in dataclasses.fields(SamplingParams) if field.name not in CONSTRAINTS)
CHAT_OPTIONS = tuple(ChatOptions.__annotations__)
_READ = (
    *SAMPLING,
    *CONSTRAINTS,
    *("model", "max_completion_tokens", "best_of", "stream", "stream_options", "request_id", "session_id"),
    *("response_format", "structured_outputs", "guided_json", "guided_regex", "guided_choice"),
    *("return_token_ids", "return_tokens_as_token_ids", "safety_identifier", "user"),
)
_HARMLESS = (
    *("metadata", "store", "service_tier", "prediction"),
    *("prompt_cache_key", "prompt_cache_options", "prompt_cache_retention"),
    *("guided_decoding_backend", "stream_interval"),
    *("length_penalty", "early_stopping"),  # of a beam search, which is refused
    "truncation_side",  # likewise, it refines a field that is refused
    "spaces_between_special_tokens",  # which changes nothing in a tokenizer.json's text
)
# OpenAI's and vLLM's fields that are not implemented, each with the values at which it asks for nothing.
_NEUTRAL: dict[str, tuple[Any, ...]] = {
    "allowed_token_ids": (),
    "bad_words": ([],),
    "guided_grammar": (),
    "guided_whitespace_pattern": (),
    "include_stop_str_in_output": (False,),
    "kv_transfer_params": ({},),
    "logits_processors": ([],),
    "logprob_token_ids": ([],),
    "priority": (0,),
    "repetition_detection": (),
    "structural_tag": (),
    "thinking_token_budget": (-1,),
    "truncate_prompt_tokens": (),
    "use_beam_search": (False,),
    "vllm_xargs": ({},),
}


@dataclasses.dataclass(frozen=True)
class Fields:
    """The fields of one endpoint."""

    passing: tuple[str, ...]
    neutral: Mapping[str, tuple[Any, ...]]

    def __contains__(self, name: str) -> bool:
        return name in self.passing or name in self.neutral

    def check(self, body: Mapping[str, Any]) -> None:
        for name, value in body.items():
            if name in self.neutral:
                refuse_unless(name, value, *self.neutral[name])
            elif name not in self.passing:
                close = difflib.get_close_matches(name[:64], self.passing, n=1, cutoff=0.8)
                hint = f"; did you mean {close[0]}?" if close else ""
                raise InvalidRequest(f"this endpoint has no field {reprlib.repr(name)}{hint}", name[:64])


FIELDS = {
    COMPLETIONS: Fields(
        (*_READ, *_HARMLESS, "prompt", "echo"),
        _NEUTRAL | {"prompt_embeds": (), "suffix": ("",)},
    ),
    CHAT: Fields(
        (
            *_READ,
            *_HARMLESS,
            *CHAT_OPTIONS,
            *("messages", "top_logprobs", "include_reasoning"),
        ),
        _NEUTRAL
        | {
            "audio": (),
            "chat_template": (),
            "documents": ([],),
            "echo": (False,),
            "function_call": ("none", "auto"),
            "functions": ([],),
            "modalities": (["text"],),
            "moderation": (),
            "verbosity": ("medium",),
            "web_search_options": (),
        },
    ),
}


def refuse_unless(name: str, value: Any, *neutral: Any) -> None:
    if value is not None and value not in neutral:
        remedy = f" or set it to {neutral[0]!r}" if neutral else ""
        raise InvalidRequest(f"{name} is not supported; leave it out{remedy}", name)
