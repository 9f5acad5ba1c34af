"""One call to a decode worker, and the prefill workers that it uses. It runs on the router's event loop."""

import asyncio
import contextlib
import dataclasses
import logging
import time
from collections.abc import Callable
from typing import Any

import grpc

from infire_jax.contracts.engine import Request, TokenEvent
from infire_jax.errors import CheckpointError
from infire_jax.rpc import links, worker_wire
from infire_jax.rpc import worker_pb2 as pb
from infire_serve.router.kv_proxy import KVProxy
from infire_serve.router.pool import Member, Work
from infire_serve.router.worker_registry import WorkerRegistry

logger = logging.getLogger("infire_jax")

QUEUED_SECONDS = 1.0


class Lost(Exception):
    """The decode worker failed, and another may go on."""


class Unsupplied(Lost):
    """The decode worker got no KV from any prefill worker. The fault may lie in its own links."""


class Full(Lost):
    """The decode worker has more calls than it lets wait."""


@dataclasses.dataclass
class _Fetch:
    source: Member
    tokens: int
    failed: list[Member]
    proxy: KVProxy | None = None


class DecodeAttempt:
    """Runs `samples` of a request on a decode worker. They count towards its load from now until `close`."""

    def __init__(
        self, registry: WorkerRegistry, worker: Member, request: Request, samples: range, work: Work
    ) -> None:
        self.worker, self.samples = worker, samples
        self._began, self._progressed, self._prefilling = time.monotonic(), False, False
        self.fault = "the call was cancelled"  # which gRPC also does to one that it has given up by itself
        self._registry, self._work, self._request_id = registry, work, request.request_id
        self._task: asyncio.Task[None] | None = None
        self._lengths = dict.fromkeys(samples, work.tokens)  # of those that go on
        worker.load += sum(self._lengths.values())
        self._fetches: dict[int, _Fetch] = {}
        self._commands: asyncio.Queue[pb.DecodeOrder | None] = asyncio.Queue()
        self._commands.put_nowait(
            pb.DecodeOrder(request=worker_wire.pack_request(request, registry.identity))
        )

    @property
    def in_vain(self) -> bool:
        """Whether its failure counts against the request, which must not go round the workers for ever.

        It does not if a token came, or if the request only stood in the worker's queue for a while.
        """
        queued = not self._prefilling and time.monotonic() - self._began > QUEUED_SECONDS
        return not (self._progressed or queued)

    async def run(self, on_event: Callable[[TokenEvent], None]) -> None:
        """Run until the samples have ended. Raises `Lost`, or an `InfireError` that ends the request."""
        self._task, metadata = asyncio.current_task(), self._registry.credentials.metadata
        call = self._registry.stub(self.worker).Decode(metadata=metadata)  # type: ignore[call-arg]
        writing = asyncio.create_task(self._write_commands(call))
        try:
            while self._lengths and isinstance(report := await call.read(), pb.DecodeReport):
                self._take(report, on_event)
        except grpc.aio.AioRpcError as error:
            if self._lengths:
                raise _meaning(error) from None
        finally:
            call.cancel()
            writing.cancel()
        if self._lengths:
            raise Lost("it ended the call early")

    def cancel(self, index: int) -> None:
        if index in self._lengths:
            self.worker.load -= self._lengths.pop(index)
            command = pb.DecodeOrder(cancel_sample=index - self.samples.start)
            self._commands.put_nowait(command if self._lengths else None)

    def depends_on(self, member: Member) -> bool:
        return member is self.worker or any(member is fetch.source for fetch in self._fetches.values())

    def give_up(self, fault: str) -> None:
        if self._task:
            self.fault = fault
            self._task.cancel()

    def close(self) -> None:
        self.worker.load -= sum(self._lengths.values())
        self._lengths.clear()
        for number in list(self._fetches):
            self._release(number)
        self._commands.put_nowait(None)

    async def _write_commands(self, call: Any) -> None:
        """Write the commands. Given an iterator of them, gRPC would format a traceback for every call."""
        with contextlib.suppress(grpc.aio.AioRpcError, asyncio.InvalidStateError):  # which `run` sees too
            while (command := await self._commands.get()) is not None:
                await call.write(command)
            await call.done_writing()

    def _take(self, report: pb.DecodeReport, on_event: Callable[[TokenEvent], None]) -> None:
        for message in report.events:
            event = worker_wire.unpack_event(message, self.samples.start)
            if event.index in self._lengths:
                self._progressed = True
                self._lengths[event.index] += 1
                self.worker.load += 1
                if event.finish_reason:
                    self.worker.load -= self._lengths.pop(event.index)
                on_event(event)
        for wanted in report.wanted:
            self._assign(wanted)
        for number in report.fetched:
            self._release(number)

    def _assign(self, wanted: pb.PrefillWanted) -> None:
        self._prefilling = True
        pool, last = self._registry.prefill, self._release(wanted.fetch)
        failed = [*last.failed, last.source] if last else []
        if last:
            why = (last.proxy and last.proxy.failure) or wanted.failure
            logger.warning("request %s: prefill failed at %s: %s", self._request_id, last.source.address, why)
            if len(failed) > len(pool.members) or pool.failure:
                raise Unsupplied(f"prefill failed at {last.source.address}: {why}")
        length = len(wanted.job.token_ids)
        work = dataclasses.replace(self._work, tokens=length, length=length)
        source, tokens = pool.choose(work, failed)
        source.load += tokens
        self._fetches[wanted.fetch] = fetch = _Fetch(source, tokens, failed)
        if source.address in self.worker.sources:
            command = pb.DecodeOrder(source=pb.PrefillSource(fetch=wanted.fetch, address=source.address))
            self._commands.put_nowait(command)
        else:
            fetch.proxy = KVProxy(self._registry, source, self.worker, wanted, self.give_up)

    def _release(self, number: int) -> _Fetch | None:
        if fetch := self._fetches.pop(number, None):
            fetch.source.load -= fetch.tokens
            if fetch.proxy:
                fetch.proxy.cancel()
        return fetch


def _meaning(error: grpc.aio.AioRpcError) -> Exception:
    """The error that a failed call stands for. Any but `Lost`, another worker would answer too."""
    code, details = error.code(), error.details() or error.code().name
    if code == grpc.StatusCode.INVALID_ARGUMENT:
        return links.refusal_of(error)
    if code == grpc.StatusCode.DATA_LOSS:
        return CheckpointError(details)
    return Full(details) if code == grpc.StatusCode.RESOURCE_EXHAUSTED else Lost(details)
