"""Penalties, biases and bans, as a list of changes that follows the tokens seen and not the vocabulary."""

import weakref
from collections import abc

import numpy as np

from infire_jax.scheduler.sequence import Row, Sequence


class TokenCounts:
    """The tokens that one sequence's settings touch, and how often it has seen each."""

    def __init__(self, sequence: Sequence) -> None:
        sampling = sequence.sampling
        prompt = np.array(sequence.request.prompt_ids if sampling.repetition_penalty != 1 else (), np.int32)
        biased = np.array([token for token, _ in sampling.logit_bias], np.int32)
        self.ids = np.unique(np.concatenate([prompt, biased, np.array([*sampling.stop_ids], np.int32)]))
        self.prompted = np.isin(self.ids, prompt)
        self.stops = np.isin(self.ids, [*sampling.stop_ids])
        self.counts, self.bias = np.zeros((2, len(self.ids)), np.float32)
        self.bias[np.searchsorted(self.ids, biased)] = [bias for _, bias in sampling.logit_bias]
        self.counted = sequence.prompt_length

    def changes(self, row: Row) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        tokens, sampling = row.sequence.tokens, row.sequence.sampling
        for token in tokens[self.counted :]:
            place = self._place(token)
            self.counts[place] += 1
        self.counted = len(tokens)
        for token in row.drafts:
            self._place(token)
        counts = self.counts.copy()
        np.add.at(counts, np.searchsorted(self.ids, row.drafts), 1)
        repetition = np.where(self.prompted | (counts > 0), np.float32(sampling.repetition_penalty), 1)
        bias = self.bias - sampling.frequency_penalty * counts - sampling.presence_penalty * np.sign(counts)
        return self.ids, repetition, np.where(self.stops & too_short(row), -np.inf, bias)

    def _place(self, token: int) -> int:
        """A token's entry. A new token gets one, which changes nothing until it is counted."""
        place = int(np.searchsorted(self.ids, token))
        if place == len(self.ids) or self.ids[place] != token:
            self.ids = np.insert(self.ids, place, token)
            self.prompted, self.stops = (np.insert(flags, place, 0) for flags in (self.prompted, self.stops))
            self.counts, self.bias = (np.insert(values, place, 0) for values in (self.counts, self.bias))
        return place


def too_short(row: Row) -> bool:
    return row.position - row.sequence.prompt_length < row.sequence.sampling.min_tokens


def needs_changes(row: Row) -> bool:
    sampling = row.sequence.sampling
    penalised = sampling.repetition_penalty != 1 or sampling.presence_penalty or sampling.frequency_penalty
    return bool(penalised or sampling.logit_bias or too_short(row))


class Penalties:
    def __init__(self) -> None:
        self._token_counts: weakref.WeakKeyDictionary[Sequence, TokenCounts] = weakref.WeakKeyDictionary()

    def changes(self, rows: abc.Mapping[int, Row]) -> np.ndarray | None:
        """The changes to these rows of logits, as `sampler.adjust` takes them, if there are any."""
        entries = []
        for at, row in rows.items():
            if needs_changes(row):
                if row.sequence not in self._token_counts:
                    self._token_counts[row.sequence] = TokenCounts(row.sequence)
                ids, repetition, bias = self._token_counts[row.sequence].changes(row)
                entries.append(own := np.empty((4, len(ids)), np.int32))
                floats = own.view(np.float32)
                own[0], own[1], floats[2], floats[3] = at, ids, repetition, bias
        return np.concatenate(entries, axis=1) if any(own.size for own in entries) else None
