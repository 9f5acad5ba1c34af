"""Each constrained sequence's place in its grammar, and the tokens that it may take next."""

import weakref
from collections import abc

import numpy as np

from infire_jax.engine.contract import Matcher
from infire_jax.engine.sequence import Sequence
from infire_jax.errors import InvalidRequest


class Masks:
    """A matcher follows the tokens that have been read, so a preemption does not disturb it."""

    def __init__(self) -> None:
        self._matchers: weakref.WeakKeyDictionary[Sequence, Matcher] = weakref.WeakKeyDictionary()

    def allowed(self, sequences: abc.Sequence[Sequence], rows: int) -> np.ndarray | None:
        """A bit for each row and token, or None if every token is allowed in every row."""
        masks = None
        for row, sequence in enumerate(sequences):
            if sequence.request.grammar is None or sequence.ended:
                continue
            try:
                mask = np.frombuffer(self._matcher(sequence).allowed, np.uint8)
            except InvalidRequest:  # `advance` meets it again, where the request can be ended
                continue
            if masks is None:
                masks = np.full((rows, len(mask)), 0xFF, np.uint8)
            masks[row] = mask
        return masks

    def advance(self, sequence: Sequence, token: int) -> bool:
        """Take a token that the sequence is about to get, and tell whether it completes the structure."""
        if sequence.request.grammar is None:
            return False
        matcher = self._matcher(sequence)
        if token in sequence.sampling.stop_ids:
            return True
        matcher.advance([token])
        return matcher.complete

    def _matcher(self, sequence: Sequence) -> Matcher:
        if sequence not in self._matchers:
            assert sequence.request.grammar is not None
            matcher = sequence.request.grammar.start()
            if sequence.request.resumed:
                matcher.advance(sequence.request.resumed)
            self._matchers[sequence] = matcher
        return self._matchers[sequence]
