"""A token engine together with its tokenizer and validator, which every entry point wraps."""

import functools
import hashlib

from infire_jax.contracts.engine import TokenEngine
from infire_jax.frontend.generation import Deliver, Generation
from infire_jax.frontend.model_defaults import ModelDefaults, read_model_defaults
from infire_jax.frontend.validator import Job, Validator
from infire_jax.text.grammar.vocabulary import vocabulary
from infire_jax.text.tokenizer import Tokenizer


class TextEngine:
    def __init__(self, engine: TokenEngine, tokenizer: Tokenizer, defaults: ModelDefaults) -> None:
        self.engine, self._tokenizer, self._defaults = engine, tokenizer, defaults

    @property
    def validator(self) -> Validator:
        """A validator, made anew since a router's max_model_len follows its workers."""
        info = self.engine.info
        return Validator(self._tokenizer, self._defaults, info.vocab_size, info.max_model_len)

    @functools.cached_property
    def fingerprint(self) -> str:
        """A reply's `system_fingerprint`: a hash of the weights, the adapter and the chat template."""
        parts = f"{self.engine.info.fingerprint} {self._tokenizer.template_digest}"
        return f"fp_{hashlib.sha256(parts.encode()).hexdigest()[:16]}"

    @classmethod
    def around(cls, engine: TokenEngine, chat_template: str | None = None) -> "TextEngine":
        """Wrap an engine. `chat_template` is the source of a template that replaces the model's own."""
        folder = engine.info.folder
        return cls(engine, Tokenizer(folder, chat_template), read_model_defaults(folder))

    def start(self, job: Job, deliver: Deliver, *, stream: bool) -> Generation:
        return Generation(
            self.engine, self._tokenizer, job, deliver, stream=stream, fingerprint=self.fingerprint
        )

    def warm_up(self) -> None:
        """Do now what the first request of each kind would wait for."""
        vocabulary(self._tokenizer, self.engine.info.vocab_size)
        self.engine.warm_up()

    def close(self) -> None:
        self.engine.close()
