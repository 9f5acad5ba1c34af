"""Kills, freezes and drains workers on a seeded schedule, which counts requests and not seconds.

The first worker of each role is only ever frozen. It lives through the whole run, so a leak shows in it.
"""

import asyncio
import collections
import dataclasses
import random
import signal

import aiohttp

from harness.soak.nodes import OwnNode

# A pause is a freeze that ends before the router's pings would notice it.
KINDS = ("kill", "freeze", "drain", "pause")
PAUSE_SECONDS = 2.0
DRAIN_SECONDS = (0, 25)  # in turn, so that requests outlast one drain and finish within the next


@dataclasses.dataclass(frozen=True)
class Fault:
    at: int  # the number of the request before which it strikes
    kind: str
    role: str
    worker: int


def plan_faults(count: int, requests: int, workers: int, seed: int) -> list[Fault]:
    """Roles take turns. Any four faults in a row from the start have each kind, and eight each pair."""
    chance, faults = random.Random(seed), list[Fault]()
    for number in range(count):
        if number % 8 == 0:
            kinds = chance.sample(KINDS, 4)
            kinds += reversed(kinds)  # which gives each kind to the other role
        kind, role = kinds[number % 8], ("decode", "prefill")[number % 2]
        at = int((number + chance.uniform(0.75, 1.25)) * requests / (count + 1))
        faults.append(Fault(at, kind, role, chance.randrange(kind in ("kill", "drain"), workers)))
    return faults


class Faults:
    """Carries out a plan. Each role has one worker down at most, and both roles may have one at once."""

    def __init__(
        self,
        plan: list[Fault],
        router: OwnNode,
        pools: dict[str, list[OwnNode]],
        http: aiohttp.ClientSession,
        lead: int,
    ) -> None:
        self._plan, self._router, self._pools, self._http = collections.deque(plan), router, pools, http
        self._lead = lead
        self._under_way: dict[str, asyncio.Task[None]] = {}
        self.injected: collections.Counter[str] = collections.Counter()

    async def before(self, number: int) -> None:
        """Strike if a fault is due. `lead` requests earlier, hold the load until that role has recovered.

        So a slow machine gets the same faults as a fast one, and each finds requests in flight.
        """
        while self._plan and number >= (fault := self._plan[0]).at - self._lead:
            if earlier := self._under_way.pop(fault.role, None):
                await earlier
            if number < fault.at:
                return
            self._under_way[fault.role] = asyncio.create_task(self._strike(self._plan.popleft()))

    async def recover(self) -> None:
        await asyncio.gather(*self._under_way.values())

    def cancel(self) -> None:
        for task in self._under_way.values():
            task.cancel()

    async def _strike(self, fault: Fault) -> None:
        worker = self._pools[fault.role][fault.worker]
        process = worker.server.process
        self.injected[f"{fault.kind} {fault.role}"] += 1
        if fault.kind == "pause":
            process.send_signal(signal.SIGSTOP)
            await asyncio.sleep(PAUSE_SECONDS)
            process.send_signal(signal.SIGCONT)
        elif fault.kind == "freeze":
            process.send_signal(signal.SIGSTOP)
            await self._until_in_service(worker, False)
            process.send_signal(signal.SIGCONT)
        else:
            process.send_signal(signal.SIGKILL if fault.kind == "kill" else signal.SIGTERM)
            await worker.until_ended(-signal.SIGKILL if fault.kind == "kill" else 0)
            await self._until_in_service(worker, False)
            worker.start(f"--drain-seconds={DRAIN_SECONDS[worker.starts % 2]}")
            await worker.until_ready()
            await worker.scrape(self._http)
        await self._until_in_service(worker, True)

    async def _until_in_service(self, worker: OwnNode, wanted: bool) -> None:
        what = f"took {worker.name} {'into' if wanted else 'out of'} service"
        await self._router.until(lambda: self._router.in_service.get(worker.address) == wanted, what)
