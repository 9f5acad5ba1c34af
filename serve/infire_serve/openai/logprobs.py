"""Log-probabilities in their three shapes: a completion's, a chat's, and vLLM's for a prompt."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from infire_jax.frontend.results import Output, Result
from infire_jax.text.detokenizer import Detokenizer
from infire_jax.text.tokenizer import Tokenizer


class Scored(NamedTuple):
    token_id: int
    logprob: float | None  # a prompt's first token has none
    top: dict[int, float]


def of_output(output: Output) -> list[Scored]:
    tops = output.top_logprobs or [{}] * len(output.token_ids)
    return list(map(Scored, output.token_ids, output.logprobs or (), tops))


def of_prompt(result: Result, ranks: int) -> list[Scored]:
    ids = result.prompt_token_ids or []
    tops = [dict(itertools.islice((top or {}).items(), ranks)) for top in result.prompt_top_logprobs or ()]
    return list(map(Scored, ids, result.prompt_logprobs or (), tops or [{}] * len(ids)))


class Shapes:
    def __init__(self, tokenizer: Tokenizer, tokens_as_ids: bool) -> None:
        self._tokenizer, self._tokens_as_ids = tokenizer, tokens_as_ids

    def completion(self, tokens: Sequence[Scored], offsets: Sequence[int]) -> dict[str, Any]:
        return {
            "tokens": [self._name(token.token_id) for token in tokens],
            "token_logprobs": [token.logprob for token in tokens],
            "top_logprobs": [None if token.logprob is None else self._by_name(token) for token in tokens],
            "text_offset": offsets,
        }

    def chat(self, tokens: Sequence[Scored]) -> dict[str, Any]:
        def entry(token_id: int, logprob: float | None) -> dict[str, Any]:
            data = list(self._tokenizer.token_bytes(token_id))
            return {"token": self._name(token_id), "logprob": logprob, "bytes": data}

        content = [
            entry(token_id, logprob) | {"top_logprobs": [entry(*other) for other in top.items()]}
            for token_id, logprob, top in tokens
        ]
        return {"content": content, "refusal": None}

    def prompt(self, tokens: Sequence[Scored]) -> list[dict[str, Any] | None]:
        def entries(token: Scored) -> dict[str, Any]:
            ranks = {token_id: rank for rank, token_id in enumerate(token.top, 1)}
            return {
                str(token_id): {
                    "logprob": logprob,
                    "rank": ranks.get(token_id),
                    "decoded_token": self._name(token_id),
                }
                for token_id, logprob in ({token.token_id: token.logprob} | token.top).items()
            }

        return [None if token.logprob is None else entries(token) for token in tokens]

    def _by_name(self, token: Scored) -> dict[str, float | None]:
        named: dict[str, float | None] = {}
        for token_id, logprob in (*token.top.items(), (token.token_id, token.logprob)):
            named.setdefault(self._name(token_id), logprob)  # of two that are spelled alike, the likelier
        return named

    def _name(self, token_id: int) -> str:
        """A token's name.

        Part of a character is written as at OpenAI: U+FFFD would give many tokens one name.
        """
        data = self._tokenizer.token_bytes(token_id)
        if self._tokens_as_ids or not (data or (special := self._tokenizer.special_name(token_id))):
            return f"token_id:{token_id}"
        try:
            return data.decode() if data else str(special)
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)


class Offsets:
    """Where each token begins in a choice's text, in characters."""

    def __init__(self, tokenizer: Tokenizer, before: Sequence[int] = (), start: int = 0) -> None:
        self._tokenizer, self._detokenizer = tokenizer, Detokenizer(tokenizer, before)
        self._end = start

    def push(self, token_id: int) -> int:
        start, data = self._end, self._tokenizer.token_bytes(token_id)
        self._end += len(self._detokenizer.push(token_id))
        try:
            # The push may also have given a U+FFFD, for the bytes that the token before left open.
            return max(start, self._end - len(data.decode())) if data else start
        except UnicodeDecodeError:
            return start

    def within(self, text: str, ids: Sequence[int]) -> Iterator[int]:
        """The offsets in a prompt, whose text may spell out some of its special tokens."""
        for token_id in ids:
            yield min(self.push(token_id), len(text))
            if (name := self._tokenizer.special_name(token_id)) and text.startswith(name, self._end):
                self._end += len(name)
