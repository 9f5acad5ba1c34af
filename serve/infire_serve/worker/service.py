"""The RPCs of `infire.worker.v1.Worker`."""

import asyncio
import contextlib
import secrets
from collections.abc import AsyncIterator, Callable
from typing import Any, TypeVar, cast

from infire_jax.engine.engine import Engine
from infire_jax.errors import ConfigError, InvalidRequest, Unavailable
from infire_jax.frontend.text_engine import TextEngine
from infire_jax.rpc import worker_pb2 as pb
from infire_jax.rpc import worker_pb2_grpc, worker_wire
from infire_serve import text_files
from infire_serve.operations.admission import LOADING, Admission
from infire_serve.operations.compilations import compilations
from infire_serve.operations.supervisor import Supervisor
from infire_serve.rpc.service import model_info
from infire_serve.rpc.statuses import Context, statuses
from infire_serve.worker.compression import Links
from infire_serve.worker.decoding import Decoding
from infire_serve.worker.fetching import Intake, Supply
from infire_serve.worker.sending import Sending
from infire_serve.worker.sources import Sources
from infire_serve.worker.traffic import Traffic

INLINE_BYTES = 2048  # to check such a message costs less than to pass it to a thread

_Value = TypeVar("_Value")


async def _run(slow: bool, function: Callable[..., _Value], *arguments: Any) -> _Value:
    """Call a function, on a thread if it is slow. A small request thus waits for no other's grammar."""
    return await asyncio.to_thread(function, *arguments) if slow else function(*arguments)


class _Loaded:
    def __init__(self, text_engine: TextEngine, supervisor: Supervisor, sources: Sources) -> None:
        self.supervisor = supervisor
        self.engine, self.validator = cast(Engine, text_engine.engine), text_engine.validator
        layout = self.engine.kv_layout
        self.files = text_files.read(self.engine.info.folder, self.validator.tokenizer.given_template)
        identity = worker_wire.pack_identity(layout, text_files.digest(self.files))
        self.description = pb.Description(
            role=self.engine.role,
            instance=secrets.token_hex(8),
            identity=identity,
            info=model_info(text_engine),
            sources=sources.allowed,
        )
        self.traffic = Traffic(layout)
        self.intake = Intake(identity, layout, self.traffic, sources)

    def check_caller(self, role: str, identity: pb.Identity, caller: str) -> None:
        if self.engine.role != role:
            raise ConfigError(f"this is a {self.engine.role} worker, not a {role} worker")
        worker_wire.require_same(self.description.identity, identity, f"the {role} worker and {caller}")


class WorkerService(worker_pb2_grpc.WorkerServicer):
    """Serves `Worker`. gRPC cancels the task of a caller that cancels or is lost, which frees the pages."""

    def __init__(self, kv_compression: str = "auto", sources: Sources | None = None) -> None:
        self._links, self._sources = Links(kv_compression), sources or Sources()
        self._loaded: _Loaded | None = None

    @property
    def kv_bytes(self) -> int:
        return self._ready().traffic.kv_bytes

    def serve(self, text_engine: TextEngine, supervisor: Supervisor, admission: Admission) -> None:
        self._admission = admission
        self._loaded = _Loaded(text_engine, supervisor, self._sources)

    def close(self) -> None:
        self._sources.close()

    async def Describe(self, request: pb.DescribeRequest, context: Context) -> pb.Description:
        async with statuses(context):
            loaded = self._ready()
            description = pb.Description(files=loaded.files if request.with_files else None)
            description.MergeFrom(loaded.description)
            return description

    async def Status(self, request: pb.StatusRequest, context: Context) -> pb.StatusResponse:
        async with statuses(context):
            loaded = self._ready()
            stats = loaded.engine.stats()
            return pb.StatusResponse(
                running=stats.running,
                waiting=stats.waiting,
                pages_in_use=stats.pages_in_use,
                pages=stats.pages,
                preemptions=stats.preemptions,
                compilations=compilations(),
                instance=loaded.description.instance,
                kv_bytes=loaded.traffic.kv_bytes,
                kv_wire_bytes=loaded.traffic.wire_bytes,
            )

    async def Decode(self, commands: Any, context: Context) -> None:  # type: ignore[override]
        async with statuses(context), self._place() as loaded:
            first = await context.read()
            if not isinstance(first, pb.DecodeOrder) or not first.HasField("request"):
                raise InvalidRequest("a call begins with its request")
            loaded.check_caller("decode", first.request.identity, "the router's other workers")
            slow = bool(first.request.grammar) or first.ByteSize() > INLINE_BYTES
            request = await _run(slow, worker_wire.unpack_request, first.request, loaded.validator)
            await Decoding(request, context, loaded.intake).run(loaded.engine, loaded.supervisor)

    async def Prefill(self, request: pb.PrefillRequest, context: Context) -> None:  # type: ignore[override]
        async with statuses(context), self._place() as loaded:
            loaded.check_caller("prefill", request.identity, "the decode worker")
            layout, link = loaded.engine.kv_layout, self._links.to(context.peer())
            slow = request.ByteSize() > INLINE_BYTES
            job = await _run(slow, worker_wire.unpack_job, request, loaded.validator, layout.page_size)
            await Sending(loaded.engine, job, link, loaded.traffic).run(loaded.supervisor, context)

    async def Supply(self, responses: Any, context: Context) -> pb.Supplied:
        async with statuses(context):
            key = dict(context.invocation_metadata() or ()).get(worker_wire.FETCH_KEY)
            if transfer := self._ready().intake.waiting.get(str(key)):  # or it has just been cancelled
                transfer.assign(supply := Supply())
                await supply.fill(context)
            return pb.Supplied()

    @contextlib.asynccontextmanager
    async def _place(self) -> AsyncIterator[_Loaded]:
        loaded = self._ready()
        async with self._admission.in_turn():
            yield loaded

    def _ready(self) -> _Loaded:
        if self._loaded is None:
            raise Unavailable(LOADING)
        return self._loaded
