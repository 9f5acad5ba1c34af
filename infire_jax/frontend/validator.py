"""The one way from a prompt and its `SamplingParams` to a request that the engine can trust."""

import dataclasses
import secrets
from collections.abc import Iterable

from infire_jax.engine.contract import Request, Sampling
from infire_jax.errors import InvalidRequest
from infire_jax.frontend import values
from infire_jax.frontend.model_defaults import ModelDefaults
from infire_jax.frontend.params import SamplingParams, given
from infire_jax.frontend.prompts import Chat, Prompt
from infire_jax.text.tokenizer import Tokenizer

DEFAULT_MAX_TOKENS = 1024
_GREEDY_BELOW = 1e-6  # dividing logits by a far smaller temperature would overflow float32
_LEAST_TOP_P = 1e-30  # keeps only the likeliest token, as any smaller value would, but is not 0 in float32


@dataclasses.dataclass(frozen=True)
class Job:
    """A valid request. Its stop strings stay on this side, since the engine knows no text."""

    request: Request
    stop: tuple[str, ...]


@dataclasses.dataclass(frozen=True)
class Validator:
    tokenizer: Tokenizer
    defaults: ModelDefaults
    vocab_size: int
    max_model_len: int

    def validate(
        self, prompt: Prompt, params: SamplingParams, request_id: str = "", session: str = ""
    ) -> Job:
        """Raises `InvalidRequest`. Tokenizing takes a while, so keep this off an event loop."""
        request_id = values.label("request_id", request_id) or secrets.token_hex(8)
        session = values.label("the session", session)
        prompt_ids = self._prompt_ids(prompt)
        request = Request(request_id, prompt_ids, self._sampling(params, prompt_ids), session=session)
        return Job(request, tuple(params.stop or ()))

    def tokenize(self, prompt: Prompt) -> tuple[int, ...]:
        if isinstance(prompt, Chat):
            return tuple(self.tokenizer.encode_chat(prompt.messages))
        return tuple(self.tokenizer.encode(prompt)) if isinstance(prompt, str) else prompt

    def _prompt_ids(self, prompt: Prompt) -> tuple[int, ...]:
        self._refuse_hopeless_text(prompt)
        ids = self.tokenize(prompt)
        if not ids or not prompt:  # an empty text may still have got a BOS
            raise InvalidRequest("the prompt is empty")
        if len(ids) > self.max_model_len:
            raise InvalidRequest(
                f"the prompt is too long: it has {len(ids)} tokens, and max_model_len is {self.max_model_len}"
            )
        self.check_ids("the prompt", ids)
        return ids

    def _refuse_hopeless_text(self, prompt: Prompt) -> None:
        """Tokenizing megabytes only to count them would take seconds."""
        if isinstance(prompt, tuple):
            return
        size = (
            len(prompt) if isinstance(prompt, str) else sum(len(turn["content"]) for turn in prompt.messages)
        )
        if size > self.max_model_len and size > self.max_model_len * self.tokenizer.longest_token:
            raise InvalidRequest(
                f"the prompt is too long: it has {size} characters, and max_model_len is "
                f"{self.max_model_len} tokens"
            )

    def check_ids(self, name: str, ids: Iterable[int]) -> None:
        for token in ids:
            if token >= self.vocab_size:
                raise InvalidRequest(
                    f"token id {token} in {name} is outside the vocabulary (0 to {self.vocab_size - 1})"
                )

    def _sampling(self, params: SamplingParams, prompt_ids: tuple[int, ...]) -> Sampling:
        self.check_ids("logit_bias", params.logit_bias or ())
        chosen = given(self.defaults.params) | given(params)
        for name in ("stop", "stop_token_ids", "ignore_eos"):
            chosen.pop(name, None)
        chosen.update(
            max_tokens=self._max_tokens(params, len(prompt_ids)),
            stop_ids=self._stop_ids(params),
            logit_bias=tuple(sorted((params.logit_bias or {}).items())),
        )
        chosen.setdefault(
            "seed", secrets.randbits(53)
        )  # survives a reader that takes JSON numbers as doubles
        sampling = Sampling(**chosen)
        return dataclasses.replace(
            sampling,
            temperature=sampling.temperature if sampling.temperature >= _GREEDY_BELOW else 0.0,
            top_p=max(sampling.top_p, _LEAST_TOP_P),
            top_k=sampling.top_k if 0 < sampling.top_k < self.vocab_size else 0,
        )

    def _max_tokens(self, params: SamplingParams, prompt_length: int) -> int:
        room = self.max_model_len - prompt_length
        name, needed = "max_tokens", params.max_tokens
        if needed is None:
            name, needed = "min_tokens", params.min_tokens or 0
            if room == 0:
                raise InvalidRequest(
                    f"the prompt is too long: its {prompt_length} tokens fill max_model_len and leave no "
                    "room for a reply; max_tokens=0 only scores it"
                )
        if needed > room:
            raise InvalidRequest(
                f"{name} is {needed}, but the prompt's {prompt_length} tokens leave room for {room} "
                f"within max_model_len ({self.max_model_len})"
            )
        if params.max_tokens is not None:
            return needed
        return min(room, max(needed, self.defaults.params.max_tokens or DEFAULT_MAX_TOKENS))

    def _stop_ids(self, params: SamplingParams) -> frozenset[int]:
        ids = set(params.stop_token_ids or ())
        self.check_ids("stop_token_ids", ids)
        if not params.ignore_eos:
            own = (*self.defaults.stop_ids, self.tokenizer.eos_id)
            # Some checkpoints list an id, such as -1, that the model cannot produce.
            ids.update(token for token in own if token is not None and 0 <= token < self.vocab_size)
        if params.min_tokens and len(ids) == self.vocab_size:
            raise InvalidRequest("min_tokens cannot be met: every token of the vocabulary is a stop token")
        return frozenset(ids)
