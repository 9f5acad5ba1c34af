"""Passes KV from a prefill to a decode worker, so that neither has to connect to the other."""

import asyncio
from collections.abc import AsyncIterator, Callable
from typing import Any

import grpc

from infire_jax.rpc import worker_pb2 as pb
from infire_jax.rpc import worker_wire
from infire_serve.router.pool import Member
from infire_serve.router.worker_registry import WorkerRegistry

_SERVICE = pb.DESCRIPTOR.services_by_name["Worker"].full_name


class KVProxy:
    """Forwards one transfer on the router's event loop, a message at a time and without parsing it.

    If the source fails, the supply just ends, and the decode worker asks again. If the supply itself fails,
    that worker might wait for ever, which is what `on_lost` is for.
    """

    def __init__(
        self,
        registry: WorkerRegistry,
        source: Member,
        target: Member,
        wanted: pb.PrefillWanted,
        on_lost: Callable[[str], None],
    ) -> None:
        self.failure = ""  # the source's
        metadata = registry.credentials.metadata
        prefill: Any = registry.channels[source].unary_stream(f"/{_SERVICE}/Prefill")
        supply: Any = registry.channels[target].stream_unary(f"/{_SERVICE}/Supply")
        self._prefill = prefill(wanted.job.SerializeToString(), metadata=metadata)
        self._supply = supply(self._messages(), metadata=(*metadata, (worker_wire.FETCH_KEY, wanted.key)))
        self._watching = asyncio.create_task(self._watch(on_lost))

    def cancel(self) -> None:
        for each in (self._watching, self._supply, self._prefill):
            each.cancel()

    async def _messages(self) -> AsyncIterator[bytes]:
        try:
            while isinstance(message := await self._prefill.read(), bytes):
                yield message
        except grpc.aio.AioRpcError as error:
            self.failure = error.details() or error.code().name

    async def _watch(self, on_lost: Callable[[str], None]) -> None:
        if (code := await self._supply.code()) != grpc.StatusCode.OK:
            on_lost(f"it took no KV: {await self._supply.details() or code.name}")
