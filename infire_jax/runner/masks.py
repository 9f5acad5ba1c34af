"""Each constrained sequence's place in its grammar, and the tokens that it may take next."""

import weakref
from collections import abc
from typing import TypeAlias

import numpy as np

from infire_jax.contracts.engine import Matcher
from infire_jax.errors import InvalidRequest
from infire_jax.scheduler.sequence import Row, Sequence

Trail: TypeAlias = dict[tuple[int, ...], Matcher]  # by the drafts that follow the tokens that have been read


class Masks:
    """The sequences' grammar matchers. Each follows the tokens read, so a preemption does not disturb it."""

    def __init__(self) -> None:
        self._trails: weakref.WeakKeyDictionary[Sequence, Trail] = weakref.WeakKeyDictionary()

    def allowed(self, rows: abc.Mapping[int, Row]) -> np.ndarray | None:
        """A bit for each token, in each row up to the last of these. None if every token is allowed."""
        masks = None
        for at, (sequence, drafts) in rows.items():
            if sequence.request.grammar is None or sequence.ended:
                continue
            try:
                mask = np.frombuffer(self._matcher(sequence, drafts).allowed, np.uint8)
            except InvalidRequest:  # `advance` meets it again, where the request can be ended
                continue
            if masks is None:
                masks = np.full((max(rows) + 1, len(mask)), 0xFF, np.uint8)
            masks[at] = mask
        return masks

    def goes_on(self, row: Row, token: int) -> bool:
        """Whether the row may yield this token, and another can follow. If not, it is no use as a draft."""
        sequence, drafts = row
        if token in sequence.sampling.stop_ids:
            return False
        if sequence.request.grammar is None:
            return True
        try:
            allowed = self._matcher(sequence, drafts).allowed[token // 8] >> token % 8 & 1
            return bool(allowed) and not self._matcher(sequence, (*drafts, token)).complete
        except InvalidRequest:
            return False

    def advance(self, sequence: Sequence, token: int) -> bool:
        """Take a token that the sequence is about to get, and tell whether it completes the constraint."""
        if sequence.request.grammar is None:
            return False
        matcher = self._matcher(sequence, ())
        if token in sequence.sampling.stop_ids:
            return True
        trail = {
            drafts[1:]: each for drafts, each in self._trails[sequence].items() if drafts[:1] == (token,)
        }
        if not trail:
            matcher.advance([token])
        self._trails[sequence] = trail = trail or {(): matcher}
        return trail[()].complete

    def _matcher(self, sequence: Sequence, drafts: tuple[int, ...]) -> Matcher:
        if sequence not in self._trails:
            assert sequence.request.grammar is not None
            matcher = sequence.request.grammar.start()
            if sequence.request.resumed:
                matcher.advance(sequence.request.resumed)
            self._trails[sequence] = {(): matcher}
        trail = self._trails[sequence]
        if drafts not in trail:
            matcher = self._matcher(sequence, drafts[:-1]).fork()
            matcher.advance(drafts[-1:])
            trail[drafts] = matcher
        return trail[drafts]
