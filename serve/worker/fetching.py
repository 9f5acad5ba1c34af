"""A decode worker's side of one transfer: asks the router for a source, and for another if that fails."""

import contextlib
import dataclasses
import logging
import queue
import threading
from collections.abc import Callable, Generator, Iterator
from typing import Any

import grpc

from infire_jax.errors import Unavailable
from infire_jax.handover.contract import KVBlock, KVLayout, Prefilled, PrefillJob
from infire_jax.handover.packing import BlockPacker
from infire_jax.rpc import links, worker_pb2_grpc, worker_wire
from infire_jax.rpc import worker_pb2 as pb
from serve.worker.traffic import Traffic

logger = logging.getLogger("infire_jax")


@dataclasses.dataclass(eq=False)
class _Connection:
    channel: grpc.Channel
    users: int = 0


class Sources:
    """The connections to prefill workers. Safe from any thread."""

    def __init__(self, identity: pb.Identity, layout: KVLayout, traffic: Traffic) -> None:
        self.identity, self.layout, self.traffic = identity, layout, traffic
        self._current: dict[str, _Connection] = {}
        self._lock = threading.Lock()

    @contextlib.contextmanager
    def stub(self, address: str) -> Iterator[worker_pb2_grpc.WorkerStub]:
        """A channel that failed is not used again: in its backoff it would refuse a restarted worker."""
        with self._lock:
            if address not in self._current:
                self._current[address] = _Connection(links.worker_channel(address))
            connection = self._current[address]
            connection.users += 1
        failed = False
        try:
            yield worker_pb2_grpc.WorkerStub(connection.channel)
        except grpc.RpcError as error:
            failed = error.code() != grpc.StatusCode.CANCELLED
            raise
        finally:
            with self._lock:
                connection.users -= 1
                if failed and self._current.get(address) is connection:
                    del self._current[address]
                unused = not connection.users and self._current.get(address) is not connection
            if unused:
                connection.channel.close()

    def close(self) -> None:
        """Those in use close when their transfers end."""
        with self._lock:
            idle = [connection for connection in self._current.values() if not connection.users]
            self._current.clear()
        for connection in idle:
            connection.channel.close()


class RemoteTransfer:
    """A `Transfer`. It tries for as long as the router names sources; the router knows when to give up."""

    def __init__(
        self, job: PrefillJob, number: int, sources: Sources, report: Callable[[pb.DecodeReport], None]
    ) -> None:
        self._job, self._number, self._sources, self._report = job, number, sources, report
        self._addresses: queue.SimpleQueue[str | None] = queue.SimpleQueue()
        self._call: Any = None
        self._cancelled = False

    def assign(self, address: str) -> None:
        self._addresses.put(address)

    def cancel(self) -> None:
        self._cancelled = True
        self._addresses.put(None)
        if call := self._call:
            call.cancel()

    def __iter__(self) -> Iterator[KVBlock | Prefilled]:
        failure = ""
        try:
            while address := self._ask(failure):
                try:
                    prefilled = yield from self._blocks(address)
                    break
                except grpc.RpcError as error:
                    failure = error.details() or error.code().name
                except Unavailable as error:
                    failure = str(error)
                if not self._cancelled:
                    logger.warning(
                        "request %s lost its prefill at %s: %s", self._job.request_id, address, failure
                    )
            else:
                return
        finally:
            self._report(pb.DecodeReport(fetched=[self._number]))
        yield prefilled

    def _ask(self, failure: str) -> str | None:
        if self._cancelled:
            return None
        wanted = pb.PrefillWanted(fetch=self._number, tokens=len(self._job.token_ids), failure=failure)
        self._report(pb.DecodeReport(wanted=[wanted]))
        return self._addresses.get()

    def _blocks(self, address: str) -> Generator[KVBlock, None, Prefilled]:
        """Moves the job's start on with each sound block, so that another source sends only the rest."""
        sources, packer = self._sources, BlockPacker(self._sources.layout)
        with sources.stub(address) as stub:
            self._call = call = stub.Prefill(worker_wire.pack_job(self._job, sources.identity))
            try:
                if self._cancelled:  # `cancel` may have looked before there was a call
                    call.cancel()
                for response in call:
                    if response.HasField("prefilled") and self._job.start == len(self._job.token_ids) - 1:
                        return worker_wire.unpack_prefilled(response.prefilled)
                    if not response.HasField("block") or response.block.start != self._job.start:
                        break
                    block = packer.unpack(response.block)
                    sources.traffic.count(response.block)
                    self._job = dataclasses.replace(self._job, start=block.stop)
                    yield block
            finally:
                call.cancel()
        raise Unavailable(f"it left out the KV from position {self._job.start} on")
