"""The seeded pool of distinct requests that a run draws from, and what each must be answered with."""

import dataclasses
import random
from typing import Any, TypeAlias

SHORT_PROMPT, LONG_PROMPT, SHARED_PREFIX = 40, 160, 32  # a long prompt's KV travels in two blocks
SHORT_REPLY, LONG_REPLY = 3, 24
LONG_EVERY = 40  # one case in so many has a long reply, which a fault or a cancellation can interrupt
SETTINGS: tuple[tuple[int, dict[str, Any]], ...] = (  # with their weights
    (8, {"temperature": 0}),
    (8, {"top_k": 20}),
    (2, {"top_p": 0.9, "min_p": 0.05, "n": 2}),
    (2, {"logprobs": 2, "repetition_penalty": 1.2}),
    (2, {"presence_penalty": 1, "frequency_penalty": 0.5, "logit_bias": {7: 2}}),
    (1, {"regex": "[a-f]{2,30}x", "ignore_eos": False}),
    (1, {"stop": list("aeiou"), "n": 3}),
)
MISTAKES: tuple[dict[str, Any], ...] = (
    {"token_ids": []},
    {"token_ids": [2**30]},
    {"max_tokens": -1},
    {"max_tokens": 2**30},
    {"n": 129},
    {"temperature": -1},
    {"regex": "(unclosed", "ignore_eos": False},
)

Tokens: TypeAlias = list[list[int]]  # of each choice: sample `s` of prompt `p` is at `p * n + s`


@dataclasses.dataclass
class Case:
    prompts: list[list[int]]
    sampling: dict[str, Any]
    expected: Tokens | None = None  # from an undisturbed run, if there was one

    @property
    def choices(self) -> int:
        return len(self.prompts) * int(self.sampling.get("n", 1))

    def spoiled(self, chance: random.Random) -> "Case":
        """The same request with a mistake in it. In a list, the last prompt is the bad one."""
        sampling = self.sampling | chance.choice(MISTAKES)
        return Case([*self.prompts[:-1], sampling.pop("token_ids", self.prompts[-1])], sampling)

    def check(self, tokens: Tokens, whole: bool) -> None:
        """Raise unless `tokens` are this case's reply, or the beginning of it."""
        if self.expected is not None:
            pairs = zip(tokens, self.expected, strict=True)
            if any(got != (wanted if whole else wanted[: len(got)]) for got, wanted in pairs):
                raise ValueError(f"it got {tokens} and not {self.expected}, for {self.sampling}")
        elif whole:
            most = self.sampling["max_tokens"]
            least = 1 if self.sampling.keys() & {"regex", "stop"} else most
            if not all(least <= len(each) <= most for each in tokens):
                raise ValueError(f"it got {list(map(len, tokens))} tokens for {self.sampling}")


def make_cases(count: int, vocab_size: int, seed: int) -> list[Case]:
    """Every `LONG_EVERY`th case, from the first on, has a long reply."""
    chance, vocabulary = random.Random(seed), range(vocab_size)
    prefixes = [chance.choices(vocabulary, k=SHARED_PREFIX) for _ in range(8)]
    weights, settings = zip(*SETTINGS, strict=True)

    def prompt() -> list[int]:
        if chance.random() < 0.03:
            return chance.choices(vocabulary, k=chance.randint(LONG_PROMPT - 30, LONG_PROMPT))
        if chance.random() < 0.2:
            return chance.choice(prefixes) + chance.choices(vocabulary, k=chance.randint(1, 8))
        return chance.choices(vocabulary, k=chance.randint(1, SHORT_PROMPT))

    def case(number: int) -> Case:
        tokens = chance.randint(1, SHORT_REPLY) if number % LONG_EVERY else LONG_REPLY
        sampling = {"max_tokens": tokens, "ignore_eos": True, "seed": chance.randrange(2**32)}
        prompts = [prompt() for _ in range(3 if chance.random() < 0.03 else 1)]
        return Case(prompts, sampling | chance.choices(settings, weights)[0])

    return [case(number) for number in range(count)]
