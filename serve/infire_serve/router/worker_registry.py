"""Follows the workers' health on the router's event loop, and lets only those serve that belong together."""

import asyncio
import concurrent.futures
import contextlib
import logging
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import grpc
from grpc_health.v1 import health_pb2, health_pb2_grpc

from infire_jax import addresses
from infire_jax.contracts.engine import EngineInfo, Memory
from infire_jax.errors import ConfigError, Unavailable
from infire_jax.rpc import links, worker_pb2_grpc, worker_wire
from infire_jax.rpc import worker_pb2 as pb
from infire_jax.rpc.credentials import Credentials
from infire_serve import text_files
from infire_serve.router.pool import Member, Pool

logger = logging.getLogger("infire_jax")

POLL_SECONDS = 0.5
ANSWER_SECONDS = (links.WORKER_PING_MS + links.WORKER_PATIENCE_MS) / 1000
FILES_SECONDS = 120.0
STATUS_SECONDS = 2.0
COUNTERS = ("preemptions", "compilations", "kv_bytes")


class WorkerRegistry:
    """The workers.

    `assembled` is done once each pool has one; until then, one that does not belong fails it.
    """

    identity: pb.Identity  # these two come with the first worker
    info: EngineInfo

    def __init__(self, prefill: Sequence[str], decode: Sequence[str], credentials: Credentials) -> None:
        every = [addresses.check(address) for address in (*prefill, *decode)]
        if twice := [address for address in every if every.count(address) > 1]:
            raise ConfigError(f"the worker {twice[0]} is named twice")
        self.prefill = Pool("prefill", [Member(address) for address in prefill])
        self.decode = Pool("decode", [Member(address) for address in decode])
        self.assembled: concurrent.futures.Future[None] = concurrent.futures.Future()
        self.credentials = credentials
        self.channels: dict[Member, grpc.aio.Channel] = {}
        self._described: dict[Member, pb.Description] = {}
        self._asked: set[Member] = set()
        self._first: str | None = None
        self._statuses: dict[Member, pb.StatusResponse] = {}  # the latest, of the present process
        self._earlier: dict[Member, pb.StatusResponse] = {}  # the counters of those before it, summed

    @property
    def failure(self) -> Unavailable | None:
        return self.decode.failure or self.prefill.failure

    def stub(self, member: Member) -> "worker_pb2_grpc.WorkerAsyncStub":
        return self._stubs[member]

    async def follow(self, folder: Path, on_silence: Callable[[Member, float], None]) -> None:
        """Poll the workers until cancelled. The model's text files are put into `folder`.

        `on_silence` learns, again and again, for how many seconds a worker has not answered.
        """
        self._folder, self._on_silence = folder, on_silence
        members = [(member, pool.role) for pool in (self.prefill, self.decode) for member in pool.members]
        self.channels = {
            member: links.async_worker_channel(member.address, self.credentials) for member, _ in members
        }
        self._stubs = {member: worker_pb2_grpc.WorkerStub(each) for member, each in self.channels.items()}
        await asyncio.gather(*(self._follow(member, role) for member, role in members))

    async def statuses(self) -> list[tuple[Member, pb.StatusResponse, bool]]:
        """The workers' latest statuses, and whether each is fresh. Ended ones stay, so sums never fall."""

        async def ask(member: Member) -> Member | None:
            with contextlib.suppress(grpc.aio.AioRpcError):
                status = await self.stub(member).Status(
                    pb.StatusRequest(), timeout=STATUS_SECONDS, metadata=self.credentials.metadata
                )
                last = self._statuses.get(member, status)
                if last.instance != status.instance:
                    earlier = self._earlier.setdefault(member, pb.StatusResponse())
                    for name in COUNTERS:
                        setattr(earlier, name, getattr(earlier, name) + getattr(last, name))
                self._statuses[member] = status
                return member
            return None

        fresh = await asyncio.gather(*(ask(member) for member in self.channels if not member.problem))
        latest = [(member, status, member in fresh) for member, status in self._statuses.items()]
        return latest + [(member, status, False) for member, status in self._earlier.items()]

    async def close(self) -> None:
        for channel in self.channels.values():
            await channel.close()

    async def _follow(self, member: Member, role: str) -> None:
        while True:
            problem = None
            try:
                await self._examine(member, role)
            except Unavailable as error:
                problem = str(error)
            except Exception as error:
                problem = str(error) if isinstance(error, ConfigError) else repr(error)
                if not self.assembled.done():
                    self.assembled.set_exception(ConfigError(f"--{role} {member.address}: {problem}"))
                if self.assembled.exception():
                    return
            if _gist(problem) != _gist(member.problem):
                state = f"out of service: {problem}" if problem else "in service"
                level = logging.WARNING if problem and self.assembled.done() else logging.INFO
                logger.log(level, "the %s worker at %s is %s", role, member.address, state)
            member.problem = problem
            self._asked.add(member)
            self._sum_up()
            if not self.assembled.done() and len(self._asked) == len(self.channels) and not self.failure:
                self.assembled.set_result(None)
            await asyncio.sleep(POLL_SECONDS)

    async def _examine(self, member: Member, role: str) -> None:
        """Check a worker's health and identity: another process may have taken its port between polls."""
        health: Any = health_pb2_grpc.HealthStub(self.channels[member])
        metadata = self.credentials.metadata
        try:
            reply = await health.Check(health_pb2.HealthCheckRequest(), timeout=ANSWER_SECONDS)
            member.heard = time.monotonic()
            if reply.status != reply.SERVING:
                raise Unavailable("its health is NOT_SERVING, as while it loads, stops or is stuck")
            first = self._first is None
            request = pb.DescribeRequest(with_files=first)
            timeout = FILES_SECONDS if first else ANSWER_SECONDS
            description = await self.stub(member).Describe(request, timeout=timeout, metadata=metadata)
        except grpc.aio.AioRpcError as error:
            if error.code() == grpc.StatusCode.UNIMPLEMENTED:
                raise ConfigError(f"it is no worker; start it with `infire serve --role {role}`") from None
            if error.code() == grpc.StatusCode.UNAUTHENTICATED:
                raise ConfigError("it wants another key; give the router its --worker-api-key") from None
            self._on_silence(member, time.monotonic() - member.heard)
            raise Unavailable(f"it does not answer: {links.explain(error.details())}") from None
        self._admit(member, role, description)

    def _admit(self, member: Member, role: str, description: pb.Description) -> None:
        identity, known = description.identity, self._described.get(member)
        if identity.protocol != worker_wire.PROTOCOL:
            raise ConfigError("it is of another release than the router")
        if description.role != role:
            raise ConfigError(f"it is a {description.role} worker")
        if self._first is None:
            text_files.write(self._folder, description.files)
            self.identity, self._first = identity, f"{description.info.model} at {member.address}"
        worker_wire.require_same(identity, self.identity, f"its {description.info.model} and {self._first}")
        if known is None or known.instance != description.instance:
            member.prefixes.clear()
            member.sources = frozenset(description.sources)
            self._note_detours(member, role)
        member.max_model_len, member.page_size = description.info.max_model_len, identity.page_size
        member.pages = description.info.kv_cache_tokens // identity.page_size
        self._described[member] = description

    def _note_detours(self, member: Member, role: str) -> None:
        others = [each.address for each in self.prefill.members if each.address not in member.sources]
        if role == "decode" and others:
            logger.info(
                "KV from %s to %s passes through the router; start that decode worker with %s to skip it",
                *(", ".join(others), member.address, " ".join(f"--prefill {each}" for each in others)),
            )

    def _sum_up(self) -> None:
        """Sum the workers' figures into `info`. While a pool is empty, the last ones stand."""
        if self.failure:
            return
        prefill, decode = (
            [self._described[member].info for member in pool.members if not member.problem]
            for pool in (self.prefill, self.decode)
        )
        every, one = [*prefill, *decode], decode[0]
        memory = Memory(
            sum(info.weight_bytes for info in every),
            one.dense_weight_bytes,
            sum(info.kv_cache_bytes for info in every),
            sum(info.kv_cache_tokens for info in decode),
        )
        length = min(info.max_model_len for info in every)
        self.info = EngineInfo(
            one.model,
            self._folder,
            one.architecture,
            one.vocab_size,
            length,
            one.weights,
            one.kernels,
            memory,
            self.identity.model,
            one.lora,
        )


def _gist(problem: str | None) -> str | None:
    """A problem without gRPC's details, which change from poll to poll."""
    return problem and problem.partition(": ")[0]
