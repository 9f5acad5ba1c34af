"""`Drafter`: the source of draft tokens."""

import abc
from collections.abc import Mapping

from infire_jax.runner.masks import Masks
from infire_jax.runner.penalties import Penalties
from infire_jax.scheduler.sequence import Sequence


class Drafter(abc.ABC):
    """A source of draft tokens. They only change how soon a token comes, so it may be wrong in any way."""

    @abc.abstractmethod
    def chances(self, sequence: Sequence, most: int) -> list[float]:
        """The chance of each draft token that could follow those read so far, if the ones before it hold."""

    @abc.abstractmethod
    def draft(
        self, counts: Mapping[Sequence, int], penalties: Penalties, masks: Masks
    ) -> dict[Sequence, tuple[int, ...]]:
        """Draft at most so many tokens for each sequence, and only such that `masks.goes_on`."""

    def seconds(self, counts: Mapping[Sequence, int]) -> float:
        """What `draft` would cost."""
        return 0.0

    def learn(self, verdicts: Mapping[Sequence, tuple[int, int]]) -> None:  # noqa: B027
        """Learn from a decode step how many drafts each sequence had, if any, and how many were right."""

    def sweep(self) -> None:  # noqa: B027
        """Let go of the sequences that no longer run."""
