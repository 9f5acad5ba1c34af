"""What the speculator asks of whatever makes the guesses."""

import abc
from collections.abc import Mapping

from infire_jax.runner.masks import Masks
from infire_jax.runner.penalties import Penalties
from infire_jax.scheduler.sequence import Sequence


class Drafter(abc.ABC):
    """A draft only ever changes how soon a token comes, so a drafter may be wrong in any way."""

    @abc.abstractmethod
    def chances(self, sequence: Sequence, most: int) -> list[float]:
        """For each draft that could follow the tokens read so far: its chance, if those before it hold."""

    @abc.abstractmethod
    def draft(
        self, counts: Mapping[Sequence, int], penalties: Penalties, masks: Masks
    ) -> dict[Sequence, tuple[int, ...]]:
        """At most so many for each sequence, and only such that `masks.goes_on`."""

    def seconds(self, counts: Mapping[Sequence, int]) -> float:
        """What `draft` would cost."""
        return 0.0

    def learn(self, verdicts: Mapping[Sequence, tuple[int, int]]) -> None:  # noqa: B027
        """After each decode step, with how many drafts each sequence had, if any, and how many were right."""

    def sweep(self) -> None:  # noqa: B027
        """Let go of the sequences that no longer run."""
