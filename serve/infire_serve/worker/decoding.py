"""One request on a decode worker: the router's commands come in, and reports go out."""

import asyncio
import itertools
import weakref

import grpc

from infire_jax.contracts.engine import Request, RequestHandle, TokenEvent
from infire_jax.contracts.kv_transfer import PrefillJob, Transfer
from infire_jax.engine.engine import Engine
from infire_jax.errors import InvalidRequest
from infire_jax.rpc import worker_pb2 as pb
from infire_jax.rpc import worker_wire
from infire_serve.event_loop import call_on
from infire_serve.operations.supervisor import Supervisor
from infire_serve.rpc.statuses import Context
from infire_serve.worker.fetching import Intake, RemoteTransfer


class Decoding:
    def __init__(self, request: Request, context: Context, intake: Intake) -> None:
        self._request, self._context, self._intake = request, context, intake
        self._loop = asyncio.get_running_loop()
        # The engine cannot wait for a reader. n times max_tokens bounds this, and None ends the call.
        self._outbox: asyncio.Queue[pb.DecodeReport | Exception | None] = asyncio.Queue()
        self._transfers: weakref.WeakValueDictionary[int, RemoteTransfer] = weakref.WeakValueDictionary()
        self._numbers = itertools.count()

    async def run(self, engine: Engine, supervisor: Supervisor) -> None:
        request = self._request
        handle = supervisor.track(request, self._on_event, lambda sink: engine.submit(request, sink, self))
        listening = asyncio.create_task(self._listen(handle))
        if request.sampling.n > 1:
            self._intake.last_pages.open(self)
        try:
            while await self._write_reports():
                pass
        finally:
            self._intake.last_pages.close(self)
            handle.cancel()
            listening.cancel()

    async def _write_reports(self) -> bool:
        """Write all waiting reports as one message, and return whether the call goes on."""
        items = [await self._outbox.get(), *(self._outbox.get_nowait() for _ in range(self._outbox.qsize()))]
        merged = pb.DecodeReport()
        for item in items:
            if item is None:
                return False
            if isinstance(item, Exception):
                raise item
            merged.MergeFrom(item)
        await self._context.write(merged)
        return True

    async def _listen(self, handle: RequestHandle) -> None:
        try:
            while (command := await self._context.read()) is not grpc.aio.EOF:  # type: ignore[attr-defined]
                self._execute(command, handle)
            self._outbox.put_nowait(None)
        except Exception as error:
            self._outbox.put_nowait(error)

    def _execute(self, command: pb.DecodeOrder, handle: RequestHandle) -> None:
        if command.HasField("source"):
            address = self._intake.sources.check(command.source.address)
            if transfer := self._transfers.get(command.source.fetch):
                transfer.assign(address)
        elif command.HasField("cancel_sample") and command.cancel_sample < self._request.sampling.n:
            handle.cancel(command.cancel_sample)
        else:
            raise InvalidRequest("after its request, a call takes only sources and samples to cancel")

    def load(self, job: PrefillJob) -> Transfer:
        """Ask the router for a prefill worker's KV. This makes the call the request's `KVConnector`."""
        number = next(self._numbers)
        self._transfers[number] = transfer = RemoteTransfer(job, number, self._intake, self._post, self)
        return transfer

    def _on_event(self, event: TokenEvent | Exception) -> None:
        self._post(
            event if isinstance(event, Exception) else pb.DecodeReport(events=[worker_wire.pack_event(event)])
        )

    def _post(self, item: pb.DecodeReport | Exception) -> None:
        call_on(self._loop, self._outbox.put_nowait, item)
