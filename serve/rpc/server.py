"""The gRPC server, with standard health and reflection.

Its event loop has a thread of its own. The caller's thread stays free to load the model, during which the
port is already held and health answers NOT_SERVING.
"""

import asyncio
import concurrent.futures
import logging
import socket
import threading
from collections.abc import Callable, Coroutine
from typing import TYPE_CHECKING, Any, Self

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from infire_jax.errors import ConfigError
from infire_jax.frontend.text_engine import TextEngine
from infire_jax.rpc import inference_pb2, inference_pb2_grpc, links, worker_pb2, worker_pb2_grpc
from serve.rpc.service import InferenceService

if TYPE_CHECKING:
    from serve.worker.service import WorkerService

logger = logging.getLogger("infire_jax")

SERVICE_NAME = inference_pb2.DESCRIPTOR.services_by_name["Inference"].full_name
WORKER_NAME = worker_pb2.DESCRIPTOR.services_by_name["Worker"].full_name
GRACE_SECONDS = 3.0  # for open calls to finish, once the server is told to stop
_WATCH_SECONDS = 0.1


class Server:
    """A context manager: it listens from entry to exit, and is ready from `serve` on."""

    address: str  # HOST:PORT, with the port that was really bound

    def __init__(self, host: str, port: int, worker: "WorkerService | None" = None) -> None:
        self._host, self._port = host.strip("[]"), port
        self._service, self._worker = InferenceService(), worker
        self._names = [SERVICE_NAME, WORKER_NAME] if worker else [SERVICE_NAME]
        self._companions: list[asyncio.Task[None]] = []
        self._stopping = asyncio.Event()
        self._listening: concurrent.futures.Future[str] = concurrent.futures.Future()
        self._thread = threading.Thread(target=lambda: asyncio.run(self._run()), name="grpc", daemon=True)

    def __enter__(self) -> Self:
        _check_free(self._host, self._port)
        self._thread.start()
        self.address = self._listening.result()
        return self

    def __exit__(self, *exception: object) -> None:
        self._loop.call_soon_threadsafe(self._stopping.set)
        self._thread.join()
        if self._worker:
            self._worker.close()

    def serve(self, text_engine: TextEngine) -> None:
        if self._worker:
            self._worker.serve(text_engine)
        self._service.text_engine = text_engine
        asyncio.run_coroutine_threadsafe(self._set_health(serving=True), self._loop).result()

    def run_beside(self, work: Callable[[], Coroutine[Any, Any, None]]) -> None:
        """Run `work` on the server's loop, since grpc.aio does not share a process well between two.

        It is cancelled once the last call has ended.
        """
        self._loop.call_soon_threadsafe(lambda: self._companions.append(asyncio.create_task(work())))

    async def _run(self) -> None:
        self._loop = asyncio.get_running_loop()
        try:
            server, address = await self._start()
        except Exception as error:
            self._listening.set_exception(error)
            return
        self._listening.set_result(address)
        watch = asyncio.create_task(self._watch_engine())
        await self._stopping.wait()
        watch.cancel()
        await self._set_health(serving=False)
        await server.stop(GRACE_SECONDS)
        for companion in self._companions:
            companion.cancel()
        # The calls that were just cancelled must unwind: gRPC prints a traceback for any that the loop ends.
        if calls := asyncio.all_tasks() - {asyncio.current_task()}:
            await asyncio.wait(calls, timeout=GRACE_SECONDS)

    async def _start(self) -> tuple[grpc.aio.Server, str]:
        server = grpc.aio.server(options=links.WORKER_OPTIONS if self._worker else links.SERVER_OPTIONS)
        self._health = health.aio.HealthServicer()  # type: ignore[attr-defined]
        await self._set_health(serving=False)
        inference_pb2_grpc.add_InferenceServicer_to_server(self._service, server)
        if self._worker:
            worker_pb2_grpc.add_WorkerServicer_to_server(self._worker, server)
        health_pb2_grpc.add_HealthServicer_to_server(self._health, server)
        names = [*self._names, health.SERVICE_NAME, reflection.SERVICE_NAME]
        reflection.enable_server_reflection(names, server)
        try:
            port = server.add_insecure_port(_address(self._host, self._port))
        except RuntimeError as error:
            raise ConfigError(f"cannot listen on {_address(self._host, self._port)}") from error
        await server.start()
        return server, _address(self._host, port)

    async def _watch_engine(self) -> None:
        healthy = True
        while True:
            await asyncio.sleep(_WATCH_SECONDS)
            failure = (text_engine := self._service.text_engine) and text_engine.engine.failure
            if healthy and failure:
                logger.error("health is NOT_SERVING: %s", failure)
                await self._set_health(serving=False)
            elif not healthy and not failure:
                logger.info("health is SERVING again")
                await self._set_health(serving=True)
            healthy = not failure

    async def _set_health(self, serving: bool) -> None:
        statuses = health_pb2.HealthCheckResponse
        for name in ("", *self._names):
            await self._health.set(name, statuses.SERVING if serving else statuses.NOT_SERVING)


def _address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def _check_free(host: str, port: int) -> None:
    """gRPC does not say why a bind failed, and wraps a port above 65535 around."""
    if not 0 <= port < 2**16:
        raise ConfigError(f"a port is a number from 0 to 65535, not {port}")
    try:
        family, kind, _, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        with socket.socket(family, kind) as probe:
            probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            probe.bind(address)
    except (OSError, UnicodeError) as error:
        reason = getattr(error, "strerror", None) or error
        raise ConfigError(f"cannot listen on {_address(host, port)}: {reason}") from None
