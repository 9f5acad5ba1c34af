"""Chooses among the workers of one role, by their tokens in flight and by what they are likely to hold."""

import dataclasses
import itertools
from collections import OrderedDict
from collections.abc import Sequence

from infire_jax.errors import Unavailable
from infire_jax.scheduler.pages import page_key, root_key

SESSION_SLACK = 8192  # tokens that a session's worker may be behind the best, before the session moves
MAX_SESSIONS = 65536


def prefix_keys(tokens: Sequence[int], page_size: int, cache_scope: bytes = b"") -> list[bytes]:
    keys = [root_key(cache_scope)]
    for stop in range(page_size, len(tokens) + 1, page_size):
        keys.append(page_key(keys[-1], tokens[stop - page_size : stop]))
    return keys[1:]


@dataclasses.dataclass(frozen=True)
class Work:
    tokens: int
    length: int  # that the sequence may reach on the worker
    keys: Sequence[bytes] = ()  # of the prompt's whole pages
    session: str = ""


@dataclasses.dataclass(eq=False)
class Member:
    """What the router knows of a worker."""

    address: str
    problem: str | None = "it has not been asked yet"  # why it is out of service
    heard: float = 0.0  # when it last answered, by the monotonic clock
    sources: frozenset[str] = frozenset()  # the prefill workers that it fetches from by itself
    max_model_len: int = 0
    pages: int = 0
    page_size: int = 1
    load: int = 0  # tokens in flight
    turn: int = 0  # when it was last chosen
    # The router's guess at its prefix cache, least recently used first. A wrong one costs only time.
    prefixes: OrderedDict[bytes, None] = dataclasses.field(default_factory=OrderedDict)

    def missing(self, work: Work) -> int:
        held = sum(1 for _ in itertools.takewhile(self.prefixes.__contains__, work.keys))
        return max(1, work.tokens - held * self.page_size)

    def remember(self, keys: Sequence[bytes]) -> None:
        for key in reversed(keys):  # a worker evicts a prefix from its end
            self.prefixes[key] = None
            self.prefixes.move_to_end(key)
        while len(self.prefixes) > self.pages:
            self.prefixes.popitem(last=False)


class Pool:
    def __init__(self, role: str, members: Sequence[Member]) -> None:
        self.role, self.members = role, members
        self._sessions: OrderedDict[str, Member] = OrderedDict()
        self._turns = itertools.count(1)

    @property
    def failure(self) -> Unavailable | None:
        problems = {member.address: member.problem for member in self.members}
        if not all(problems.values()):
            return None
        reasons = "; ".join(f"{address}: {problem}" for address, problem in problems.items())
        return Unavailable(f"no {self.role} worker is in service ({reasons})")

    def choose(self, work: Work, failed: Sequence[Member] = ()) -> tuple[Member, int]:
        """The worker with the fewest tokens to get through, this work's included, and how many those are.

        One that has `failed` this work comes last. The caller adds to the worker's load.
        """
        fit = [each for each in self.members if not each.problem and each.max_model_len >= work.length]
        if not fit:
            raise self.failure or Unavailable(f"no {self.role} worker in service holds {work.length} tokens")
        home, missing = self._sessions.get(work.session), {member: member.missing(work) for member in fit}

        def rank(member: Member) -> tuple[int, int, int]:
            cost = member.load + missing[member] - SESSION_SLACK * (member is home)
            return failed.count(member), cost, member.turn

        best = min(fit, key=rank)
        best.turn = next(self._turns)
        best.remember(work.keys)
        if work.session:
            self._sessions[work.session] = best
            self._sessions.move_to_end(work.session)
            if len(self._sessions) > MAX_SESSIONS:
                self._sessions.popitem(last=False)
        return best, missing[best]
