"""Penalties, biases and bans, as a list of changes that follows the tokens seen and not the vocabulary."""

import weakref
from collections import abc

import numpy as np

from infire_jax.engine.inputs import Adjustments
from infire_jax.engine.sequence import Sequence

ENTRIES = 4096  # in one call of the program


class Tally:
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

    def changes(self, sequence: Sequence) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        for token in sequence.tokens[self.counted :]:
            self._count(token)
        self.counted, sampling = len(sequence.tokens), sequence.sampling
        repetition = np.where(self.prompted | (self.counts > 0), np.float32(sampling.repetition_penalty), 1)
        bias = (
            self.bias
            - sampling.frequency_penalty * self.counts
            - sampling.presence_penalty * np.sign(self.counts)
        )
        return self.ids, repetition, np.where(self.stops & too_short(sequence), -np.inf, bias)

    def _count(self, token: int) -> None:
        place = int(np.searchsorted(self.ids, token))
        if place == len(self.ids) or self.ids[place] != token:
            self.ids = np.insert(self.ids, place, token)
            self.prompted, self.stops = (np.insert(flags, place, 0) for flags in (self.prompted, self.stops))
            self.counts, self.bias = (np.insert(values, place, 0) for values in (self.counts, self.bias))
        self.counts[place] += 1


def too_short(sequence: Sequence) -> bool:
    return len(sequence.tokens) - sequence.prompt_length < sequence.sampling.min_tokens


def needs_changes(sequence: Sequence) -> bool:
    sampling = sequence.sampling
    penalised = sampling.repetition_penalty != 1 or sampling.presence_penalty or sampling.frequency_penalty
    return bool(penalised or sampling.logit_bias or too_short(sequence))


def blank_adjustments() -> Adjustments:
    unused, ids = np.full(ENTRIES, np.iinfo(np.int32).max, np.int32), np.zeros(ENTRIES, np.int32)
    return Adjustments(unused, ids, np.ones(ENTRIES, np.float32), np.zeros(ENTRIES, np.float32))


class Penalties:
    def __init__(self) -> None:
        self._tallies: weakref.WeakKeyDictionary[Sequence, Tally] = weakref.WeakKeyDictionary()

    def adjustments(self, sequences: abc.Sequence[Sequence]) -> list[Adjustments]:
        """For rows of logits that follow all the tokens of these sequences, which must have been read."""
        entries = []
        for row, sequence in enumerate(sequences):
            if needs_changes(sequence):
                if sequence not in self._tallies:
                    self._tallies[sequence] = Tally(sequence)
                ids, repetition, bias = self._tallies[sequence].changes(sequence)
                entries.append((np.full(len(ids), row), ids, repetition, bias))
        columns = [np.concatenate(column) for column in zip(*entries, strict=True)]
        calls = []
        for start in range(0, len(columns[0]) if columns else 0, ENTRIES):
            calls.append(call := blank_adjustments())
            for to, column in zip((call.rows, call.ids, call.repetition, call.bias), columns, strict=True):
                to[: len(column) - start] = column[start : start + ENTRIES]
        return calls
