"""The RPCs of `infire.worker.v1.Worker`."""

import asyncio
import dataclasses
import secrets
from typing import Any, cast

from infire_jax.engine.engine import Engine
from infire_jax.errors import ConfigError, InvalidRequest, Unavailable
from infire_jax.frontend.text_engine import TextEngine
from infire_jax.handover.packing import token_bytes
from infire_jax.rpc import worker_pb2 as pb
from infire_jax.rpc import worker_pb2_grpc, worker_wire
from serve import text_files
from serve.rpc.service import model_info
from serve.rpc.statuses import Context, statuses
from serve.worker.decoding import Decoding
from serve.worker.fetching import Sources
from serve.worker.sending import send
from serve.worker.traffic import Links, Traffic


class _Loaded:
    def __init__(self, text_engine: TextEngine) -> None:
        self.engine, self.validator = cast(Engine, text_engine.engine), text_engine.validator
        layout = self.engine.kv_layout
        self.files = text_files.read(self.engine.info.folder)
        identity = worker_wire.pack_identity(layout, text_files.digest(self.files))
        self.description = pb.Description(
            role=self.engine.role,
            instance=secrets.token_hex(8),
            identity=identity,
            info=model_info(text_engine),
        )
        self.traffic = Traffic(token_bytes(layout))
        self.sources = Sources(identity, layout, self.traffic)

    def check_caller(self, role: str, identity: pb.Identity, caller: str) -> None:
        if self.engine.role != role:
            raise ConfigError(f"this is a {self.engine.role} worker, not a {role} worker")
        worker_wire.require_same(self.description.identity, identity, f"the {role} worker and {caller}")


class WorkerService(worker_pb2_grpc.WorkerServicer):
    """gRPC cancels a handler's task when its caller cancels or is lost, which frees the pages."""

    def __init__(self, kv_compression: str = "auto") -> None:
        self._links = Links(kv_compression)
        self._loaded: _Loaded | None = None

    def serve(self, text_engine: TextEngine) -> None:
        self._loaded = _Loaded(text_engine)

    def close(self) -> None:
        if self._loaded:
            self._loaded.sources.close()

    async def Describe(self, request: pb.DescribeRequest, context: Context) -> pb.Description:
        async with statuses(context):
            loaded = self._ready()
            description = pb.Description(files=loaded.files if request.with_files else None)
            description.MergeFrom(loaded.description)
            return description

    async def Status(self, request: pb.StatusRequest, context: Context) -> pb.StatusResponse:
        async with statuses(context):
            loaded = self._ready()
            return pb.StatusResponse(
                **dataclasses.asdict(loaded.engine.stats()),
                kv_bytes=loaded.traffic.kv_bytes,
                kv_wire_bytes=loaded.traffic.wire_bytes,
            )

    async def Decode(self, orders: Any, context: Context) -> None:  # type: ignore[override]
        async with statuses(context):
            loaded, first = self._ready(), await context.read()
            if not isinstance(first, pb.DecodeOrder) or not first.HasField("request"):
                raise InvalidRequest("a call begins with its request")
            loaded.check_caller("decode", first.request.identity, "the router's other workers")
            request = await asyncio.to_thread(worker_wire.unpack_request, first.request, loaded.validator)
            await Decoding(request, context, loaded.sources).run(loaded.engine)

    async def Prefill(self, request: pb.PrefillRequest, context: Context) -> None:  # type: ignore[override]
        async with statuses(context):
            loaded = self._ready()
            loaded.check_caller("prefill", request.identity, "the decode worker")
            layout, link = loaded.engine.kv_layout, self._links.to(context.peer())
            job = await asyncio.to_thread(worker_wire.unpack_job, request, loaded.validator, layout.page_size)
            await send(loaded.engine.prefill(job), layout, context, link, loaded.traffic)

    def _ready(self) -> _Loaded:
        if self._loaded is None:
            raise Unavailable("the model is still loading")
        return self._loaded
