"""The gRPC server, with standard health and reflection.

Its event loop has a thread of its own. The caller's thread stays free to load the model, during which the
port is already held and health answers NOT_SERVING.
"""

import asyncio
import concurrent.futures
import logging
import socket
import threading
from typing import Self

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from infire_jax.errors import ConfigError
from infire_jax.frontend.text_engine import TextEngine
from infire_jax.rpc import inference_pb2, inference_pb2_grpc, wire
from serve.rpc.service import InferenceService

logger = logging.getLogger("infire_jax")

SERVICE_NAME = inference_pb2.DESCRIPTOR.services_by_name["Inference"].full_name
GRACE_SECONDS = 3.0  # for open calls to finish, once the server is told to stop
_WATCH_SECONDS = 0.1
_OPTIONS = (
    ("grpc.so_reuseport", 0),  # or a second server on the same port would quietly take half of the calls
    ("grpc.max_receive_message_length", wire.MAX_REQUEST_BYTES),
    ("grpc.keepalive_time_ms", wire.KEEPALIVE_MS),  # so that a vanished client's requests end
    ("grpc.http2.max_pings_without_data", 0),
    ("grpc.http2.min_ping_interval_without_data_ms", wire.KEEPALIVE_MS // 3),
)


class Server:
    """A context manager: it listens from entry to exit, and is ready from `serve` on."""

    address: str  # HOST:PORT, with the port that was really bound

    def __init__(self, host: str, port: int) -> None:
        self._host, self._port = host.strip("[]"), port
        self._service = InferenceService()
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

    def serve(self, text_engine: TextEngine) -> None:
        self._service.text_engine = text_engine
        asyncio.run_coroutine_threadsafe(self._set_health(serving=True), self._loop).result()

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
        # The calls that were just cancelled must unwind: gRPC prints a traceback for any that the loop ends.
        if calls := asyncio.all_tasks() - {asyncio.current_task()}:
            await asyncio.wait(calls, timeout=GRACE_SECONDS)

    async def _start(self) -> tuple[grpc.aio.Server, str]:
        server = grpc.aio.server(options=_OPTIONS)
        self._health = health.aio.HealthServicer()  # type: ignore[attr-defined]
        await self._set_health(serving=False)
        inference_pb2_grpc.add_InferenceServicer_to_server(self._service, server)
        health_pb2_grpc.add_HealthServicer_to_server(self._health, server)
        names = [SERVICE_NAME, health.SERVICE_NAME, reflection.SERVICE_NAME]
        reflection.enable_server_reflection(names, server)
        try:
            port = server.add_insecure_port(_address(self._host, self._port))
        except RuntimeError as error:
            raise ConfigError(f"cannot listen on {_address(self._host, self._port)}") from error
        await server.start()
        return server, _address(self._host, port)

    async def _watch_engine(self) -> None:
        while not (text_engine := self._service.text_engine) or text_engine.engine.failure is None:
            await asyncio.sleep(_WATCH_SECONDS)
        logger.error("the engine has stopped, so health is NOT_SERVING: %s", text_engine.engine.failure)
        await self._set_health(serving=False)

    async def _set_health(self, serving: bool) -> None:
        statuses = health_pb2.HealthCheckResponse
        for name in ("", SERVICE_NAME):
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
