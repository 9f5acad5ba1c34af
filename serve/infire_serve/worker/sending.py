"""One KV transfer on a prefill worker."""

import asyncio
import time
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from infire_jax.contracts.engine import Request, Sampling, Sink, TokenEvent
from infire_jax.contracts.kv_transfer import KVBlock, PrefillJob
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


class Sending:
    """Sends a job's KV. To the supervisor it is a request for no token, which ends with its last block."""

    def __init__(self, engine: Engine, job: PrefillJob, link: Link, traffic: Traffic) -> None:
        self._engine, self._job, self._link, self._traffic = engine, job, link, traffic
        self._packer = BlockPacker(engine.kv_layout)
        self._loop = asyncio.get_running_loop()
        self._failure: asyncio.Future[Exception] = self._loop.create_future()

    async def run(self, supervisor: Supervisor, context: Context) -> None:
        request = Request(self._job.request_id, self._job.token_ids, Sampling(max_tokens=0, seed=0))
        record = supervisor.track(request, self._on_event, self._start)
        # Its own thread: in a shared pool, prompts that wait for pages could starve those that hold them.
        thread = ThreadPoolExecutor(1, "infire-kv")
        try:
            await self._write_all(thread, context)
        except Exception as error:
            record.fail(error)
            raise
        finally:
            record.cancel()
            thread.shutdown(wait=False)

    def cancel(self, index: int | None = None) -> None:
        self._transfer.cancel()

    def _start(self, sink: Sink) -> "Sending":
        self._sink, self._transfer = sink, self._engine.prefill(self._job)
        self._items = iter(self._transfer)
        return self

    def _on_event(self, event: TokenEvent | Exception) -> None:
        if isinstance(event, Exception):
            call_on(self._loop, self._failure.set_result, event)

    async def _write_all(self, thread: ThreadPoolExecutor, context: Context) -> None:
        """Write each block while the next is packed. A slow reader holds up the write, and the engine."""
        ahead = asyncio.wrap_future(thread.submit(self._pack_next))
        try:
            while True:
                # The thread may never come back from a device that is stuck.
                either: list[asyncio.Future[Any]] = [ahead, self._failure]
                await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
                if self._failure.done():
                    raise self._failure.result()
                responses, size = ahead.result()
                if not responses:
                    return
                ahead, began = asyncio.wrap_future(thread.submit(self._pack_next)), time.perf_counter()
                for response in responses:
                    await context.write(response)
                self._link.observe(size, time.perf_counter() - began)
        finally:
            ahead.cancel()

    def _pack_next(self) -> tuple[list[pb.PrefillResponse], int]:
        item = next(self._items, None)
        if item is None:
            return [], 0
        if isinstance(item, KVBlock):
            block = self._packer.pack(item, self._link.compress)
            return parts.split(pb.PrefillResponse(block=block)), self._traffic.count(block)
        self._sink(TokenEvent(0, None, finish_reason="length", cached_tokens=item.cached_tokens))
        return parts.split(pb.PrefillResponse(prefilled=worker_wire.pack_prefilled(item))), 0
