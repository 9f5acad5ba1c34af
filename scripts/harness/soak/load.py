"""The clients of a run. A fifth of their requests are invalid, cancelled or abandoned."""

import asyncio
import collections
import contextlib
import random
from collections.abc import AsyncGenerator, Awaitable, Callable

from harness.soak.caller import Caller
from harness.soak.cases import LONG_EVERY, Case, Tokens
from infire_jax.errors import InvalidRequest

ABANDONED_AT_ONCE = 64  # the oldest is then hung up on, or their connections would be a leak of our own
MOST_FAILURES = 100  # after which a run gives up


async def learn_replies(caller: Caller, cases: list[Case], clients: int) -> None:
    """Fill in what each case expects. The prompts of a list are sent one by one."""
    remaining = iter(cases)

    async def client() -> None:
        for case in remaining:
            case.expected = []
            for prompt in case.prompts:
                alone = Case([prompt], case.sampling)
                tokens: Tokens = [[] for _ in range(alone.choices)]
                async for _ in caller.by_grpc(alone, False, tokens):
                    alone.check(tokens, whole=True)
                case.expected += tokens

    await asyncio.gather(*(client() for _ in range(clients)))


class Load:
    def __init__(self, caller: Caller, cases: list[Case], seed: int, timeout: float) -> None:
        self._caller, self._cases, self._long_cases = caller, cases, cases[::LONG_EVERY]
        self._seed, self._timeout = seed, timeout
        self._abandoned: collections.deque[AsyncGenerator[None, None]] = collections.deque()
        self.counts: collections.Counter[str] = collections.Counter()
        self.features: collections.Counter[str] = collections.Counter()  # of the valid requests
        self.failures: list[str] = []

    async def run(self, requests: int, clients: int, before: Callable[[int], Awaitable[None]]) -> None:
        """Send the requests. `before` gets each one's number first, in order, and may hold up the rest."""
        numbers, turn = iter(range(requests)), asyncio.Lock()

        async def client() -> None:
            while len(self.failures) < MOST_FAILURES:
                async with turn:
                    if (number := next(numbers, None)) is None:
                        return
                    await before(number)
                kind = "valid" if number % 5 else ("invalid", "cancelled", "abandoned")[number // 5 % 3]
                try:
                    async with asyncio.timeout(self._timeout):
                        await self._request(kind, random.Random(f"{self._seed} {number}"))
                    self.counts[kind] += 1
                except Exception as error:
                    self.failures.append(f"request {number} ({kind}): {error!r}")

        async with asyncio.TaskGroup() as group:
            for _ in range(clients):
                group.create_task(client())

    async def hang_up(self, keep: int = 0) -> None:
        while len(self._abandoned) > keep:
            await self._abandoned.popleft().aclose()

    async def _request(self, kind: str, chance: random.Random) -> None:
        interrupted = kind in ("cancelled", "abandoned")
        case = chance.choice(self._long_cases if interrupted and chance.random() < 0.25 else self._cases)
        case = case.spoiled(chance) if kind == "invalid" else case
        stream = kind == "abandoned" or chance.random() < 0.5
        http = len(case.prompts) > 1 or chance.random() < 0.5  # gRPC takes no lists
        tokens: Tokens = [[] for _ in range(case.choices)]
        pieces = (self._caller.by_http if http else self._caller.by_grpc)(case, stream, tokens)
        if kind == "abandoned":  # never read again, and not closed either
            await anext(pieces)
            self._abandoned.append(pieces)
            await self.hang_up(keep=ABANDONED_AT_ONCE)
        elif kind == "cancelled":  # on its way, in a queue, or once it runs
            async with contextlib.aclosing(pieces):
                with contextlib.suppress(TimeoutError):
                    await asyncio.wait_for(anext(pieces), chance.choice([0.002, 0.05, 0.2, 0.5, 5]))
        else:
            try:
                async for _ in pieces:
                    pass
            except InvalidRequest:
                if kind == "invalid" and not any(tokens):
                    return
                raise
        if kind == "invalid":
            raise ValueError(f"it was served, with {case.sampling}")
        case.check(tokens, whole=not interrupted)
        if not interrupted:
            self.features["over HTTP" if http else "over gRPC"] += 1
            self.features.update(["streamed"] * stream + ["lists"] * (len(case.prompts) > 1))
            self.features.update(f"with {name}" for name in ("n", "regex", "stop") if name in case.sampling)
