"""One KV transfer on a prefill worker."""

import asyncio
import threading
import time
from typing import TypeAlias

from infire_jax.contracts.engine import Request, Sampling, Sink, TokenEvent
from infire_jax.contracts.kv_transfer import KVBlock, Prefilled, PrefillJob
from infire_jax.engine.engine import Engine
from infire_jax.rpc import worker_pb2 as pb
from infire_jax.rpc import worker_wire
from infire_serve.event_loop import call_on
from infire_serve.operations.supervisor import Supervisor
from infire_serve.rpc.statuses import Context
from infire_serve.worker import parts
from infire_serve.worker.compression import Link
from infire_serve.worker.packing import BlockPacker
from infire_serve.worker.traffic import Traffic

_Packed: TypeAlias = tuple[list[pb.PrefillResponse], int]  # an item's messages, and its bytes of KV


class Sending:
    """Sends a job's KV. To the supervisor it is a request for no token, which ends with its last block."""

    def __init__(self, engine: Engine, job: PrefillJob, link: Link, traffic: Traffic) -> None:
        self._engine, self._job, self._link, self._traffic = engine, job, link, traffic
        self._packer = BlockPacker(engine.kv_layout)
        self._loop = asyncio.get_running_loop()
        self._outbox: asyncio.Queue[_Packed | Exception | None] = asyncio.Queue()  # None ends the call
        self._room = threading.Semaphore(1)  # for a block in the outbox
        self._cancelled = False

    async def run(self, supervisor: Supervisor, context: Context) -> None:
        request = Request(self._job.request_id, self._job.token_ids, Sampling(max_tokens=0, seed=0))
        record = supervisor.track(request, self._on_event, self._start)
        try:
            # Its own thread: in a shared pool, prompts that wait for pages could starve those that hold them.
            # It is no daemon, since the interpreter must not end while a thread is inside XLA.
            threading.Thread(target=self._pack_all, name="infire-kv", daemon=False).start()
            await self._write_all(context)
        except Exception as error:
            record.fail(error)
            raise
        finally:
            record.cancel()

    def cancel(self, index: int | None = None) -> None:
        self._cancelled = True
        self._room.release()
        self._transfer.cancel()

    def _start(self, sink: Sink) -> "Sending":
        self._sink, self._transfer = sink, self._engine.prefill(self._job)
        return self

    def _on_event(self, event: TokenEvent | Exception) -> None:
        if isinstance(event, Exception):  # the thread may never come back from a device that is stuck
            self._post(event)

    async def _write_all(self, context: Context) -> None:
        """Write each block while the next is packed. A slow reader holds up the write, and the engine."""
        while (packed := await self._outbox.get()) is not None:
            if isinstance(packed, Exception):
                raise packed
            self._room.release()
            (responses, size), began = packed, time.perf_counter()
            for response in responses:
                await context.write(response)
            self._link.observe(size, time.perf_counter() - began)

    def _pack_all(self) -> None:
        try:
            for item in self._transfer:
                if isinstance(item, KVBlock):
                    self._room.acquire()
                if self._cancelled:
                    return
                self._post(self._pack(item))
            if not self._cancelled:  # or the call has ended, or the error that ends it is on its way
                self._post(None)
        except Exception as error:
            self._post(error)

    def _pack(self, item: KVBlock | Prefilled) -> _Packed:
        if isinstance(item, KVBlock):
            block = self._packer.pack(item, self._link.compress)
            return parts.split(pb.PrefillResponse(block=block)), self._traffic.count(block)
        self._sink(TokenEvent(0, None, finish_reason="length", cached_tokens=item.cached_tokens))
        return parts.split(pb.PrefillResponse(prefilled=worker_wire.pack_prefilled(item))), 0

    def _post(self, packed: _Packed | Exception | None) -> None:
        call_on(self._loop, self._outbox.put_nowait, packed)
