"""Prompts of real text, since a mixture's routing and a draft's luck depend on it."""

import itertools
import random
from collections.abc import Callable
from pydoc_data.topics import topics

CHARACTERS = 100_000
RANDOM_TOKENS = 3


class Prose:
    """Passages of Python's manual. Each follows a few random tokens, so that no prefix cache has met it."""

    def __init__(self, encode: Callable[[str], list[int]], seed: int | None = None) -> None:
        text = " ".join(" ".join(topics[name].split()) for name in sorted(topics))
        self._ids, self._chance = encode(text[:CHARACTERS]), random.Random(seed)

    def take(self, tokens: int) -> list[int]:
        passage = itertools.islice(itertools.cycle(self._ids), self._chance.randrange(len(self._ids)), None)
        lead = self._chance.choices(self._ids, k=RANDOM_TOKENS)
        return list(itertools.islice(itertools.chain(lead, passage), tokens))
