"""Drafts by n-gram look-up: where the text's end has occurred before, it may go on as it did there."""

import sys
import weakref
from collections.abc import Iterable, Mapping

from infire_jax.runner.masks import Masks
from infire_jax.runner.penalties import Penalties
from infire_jax.scheduler.sequence import Row, Sequence
from infire_jax.speculation.drafter import Drafter
from infire_jax.speculation.estimates import HitRate

LONGEST = 12  # tokens of a match, beyond which it is no likelier to go on
# For each length of a match, its class; and how often a match of each class goes on, in text of any kind.
CLASSES = (0, 0, 1, 2, 3, 3, 4, 4, 4, 4, 4, 4, 5)
PRIORS = (0.2, 0.35, 0.5, 0.65, 0.8, 0.9)
PRIOR_WEIGHT = 4
HALF_LIFE = 128  # tokens
NEARBY = 32  # tokens within which a copy is expected to resume after an edit
REPLAYED = 64  # new tokens that are judged one by one; any before them are only added to the text


def spell(tokens: Iterable[int]) -> str:
    """A character for each token, since strings are searched fast and need no index."""
    return "".join([chr(token % sys.maxunicode) for token in tokens])


class Match:
    """The longest earlier occurrence of one text's end. It is judged by every token, drafted or not."""

    def __init__(self) -> None:
        self.source = self.length = 0  # the `length` tokens before `source` equal the last ones
        self._text = ""
        self._left = 0  # where the last long match broke off
        self._rates = [HitRate(HALF_LIFE) for _ in PRIORS]

    def follow(self, tokens: list[int], prompt_length: int) -> None:
        if (skipped := max(prompt_length, len(tokens) - REPLAYED)) > len(self._text):
            self._text += spell(tokens[len(self._text) : skipped])
            self._search()
        for letter in spell(tokens[len(self._text) :]):
            hit = self.length > 0 and self._text[self.source] == letter
            if self.length:
                self._rates[CLASSES[self.length]].add(hit, 1, len(self._text))
            self._text += letter
            if hit:
                self.source, self.length = self.source + 1, min(self.length + 1, LONGEST)
            else:
                self._left = self.source if self.length > LONGEST // 2 else self._left
                self._search()

    def chances(self, most: int) -> list[float]:
        if not self.length:
            return []
        now = len(self._text)
        rates = [
            rate.estimate(prior, PRIOR_WEIGHT, now) for rate, prior in zip(self._rates, PRIORS, strict=True)
        ]
        return [rates[CLASSES[min(self.length + ahead, LONGEST)]] for ahead in range(most)]

    def _search(self) -> None:
        """Find the longest match. Of equal ones it takes one that resumes a copy, or else the latest."""
        text, end = self._text, len(self._text) - 1
        self.length = 0
        while self.length < LONGEST and (start := text.rfind(text[-1 - self.length :], 0, end)) >= 0:
            self.length += 1
            self.source = end = start + self.length
        if self.length and self._left:
            stop = min(self._left + NEARBY, len(text) - 1)
            if (start := text.find(text[-self.length :], max(self._left + 1 - self.length, 0), stop)) >= 0:
                self.source = start + self.length


class Lookup(Drafter):
    def __init__(self) -> None:
        self._matches: weakref.WeakKeyDictionary[Sequence, Match] = weakref.WeakKeyDictionary()

    def chances(self, sequence: Sequence, most: int) -> list[float]:
        return self._match(sequence).chances(most)

    def draft(
        self, counts: Mapping[Sequence, int], penalties: Penalties, masks: Masks
    ) -> dict[Sequence, tuple[int, ...]]:
        drafts: dict[Sequence, tuple[int, ...]] = dict.fromkeys(counts, ())
        for sequence, count in counts.items():
            match = self._match(sequence)
            # A match that reaches the text's end is a cycle, and goes round again.
            for token in (sequence.tokens[match.source : match.source + count] * count)[:count]:
                if not match.length or not masks.goes_on(Row(sequence, drafts[sequence]), token):
                    break
                drafts[sequence] += (token,)
        return drafts

    def _match(self, sequence: Sequence) -> Match:
        if (match := self._matches.get(sequence)) is None:
            match = self._matches[sequence] = Match()
        match.follow(sequence.tokens, sequence.prompt_length)
        return match
