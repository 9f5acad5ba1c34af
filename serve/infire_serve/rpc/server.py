"""The gRPC server: our services, with standard health and reflection, behind the API key."""

import logging
import math
from collections.abc import Awaitable, Callable, Sequence
from typing import Any

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from infire_jax import addresses
from infire_jax.errors import ConfigError, Unauthenticated
from infire_jax.rpc import links
from infire_jax.rpc.credentials import KEY_HEADER
from infire_serve.operations.access import Certificate, identify
from infire_serve.options import ServerOptions
from infire_serve.rpc.statuses import Context

logger = logging.getLogger("infire_jax")

PENDING_CALLS, PENDING_SECONDS = 2**17, 600
OPEN_CALLS = 2**16  # also bounds those without a ticket: health, reflection, and work that waits at a worker


class GrpcServer:
    """The gRPC server, used only on its event loop. Services are added to `server` before `start`."""

    def __init__(self, options: ServerOptions, is_worker: bool) -> None:
        idle_ms = math.ceil(1000 * options.idle_seconds)
        limits = (
            ("grpc.max_allowed_incoming_connections", options.most_connections),
            ("grpc.max_connection_idle_ms", idle_ms),
            ("grpc.server_handshake_timeout_ms", idle_ms),
            # Past these, gRPC ends a call that Python has not seen yet as CANCELLED, which nobody retries.
            ("grpc.server.max_pending_requests", PENDING_CALLS),
            ("grpc.server.max_pending_requests_hard_limit", PENDING_CALLS),
            ("grpc.server_max_unrequested_time_in_server", PENDING_SECONDS),
        )
        self.server = grpc.aio.server(
            options=(*(links.WORKER_OPTIONS if is_worker else links.SERVER_OPTIONS), *limits),
            interceptors=[_KeyCheck(options.keys)] if options.keys else None,
            maximum_concurrent_rpcs=(options.max_open_requests or 0) + OPEN_CALLS,
        )
        self._health = health.aio.HealthServicer()  # type: ignore[attr-defined]
        logging.getLogger("grpc._cython.cygrpc").addFilter(_is_a_fault)

    async def start(self, names: list[str], host: str, port: int, certificate: Certificate | None) -> int:
        """Start to listen, and return the port that was really bound."""
        self._names, address = names, addresses.join(host, port)
        for probe in addresses.listen(host, port):  # gRPC does not say why a bind failed
            probe.close()
        await self.set_health(serving=False)
        health_pb2_grpc.add_HealthServicer_to_server(self._health, self.server)
        reflection.enable_server_reflection(
            [*names, health.SERVICE_NAME, reflection.SERVICE_NAME], self.server
        )
        try:
            if certificate:
                credentials = grpc.ssl_server_credentials([(certificate.key, certificate.chain)])
                port = self.server.add_secure_port(address, credentials)
            else:
                port = self.server.add_insecure_port(address)
        except RuntimeError as error:
            raise ConfigError(f"cannot listen on {address}") from error
        await self.server.start()
        return port

    async def set_health(self, serving: bool) -> None:
        statuses = health_pb2.HealthCheckResponse
        for name in ("", *self._names):
            await self._health.set(name, statuses.SERVING if serving else statuses.NOT_SERVING)


def _is_a_fault(record: logging.LogRecord) -> bool:
    """Whether a record is worth logging. gRPC logs a traceback for a failed send to a caller that has left.

    A handler cannot catch them all, since the last send comes after it has returned.
    """
    if record.exc_info and type(record.exc_info[1]).__name__ == "ExecuteBatchError":
        logger.info("a call ended before its reply was sent")
        return False
    return True


class _KeyCheck(grpc.aio.ServerInterceptor):
    """Refuses a call before any of its messages is parsed. Health needs no key, since probes have none."""

    def __init__(self, keys: Sequence[str]) -> None:
        self._keys = keys

    async def intercept_service(  # type: ignore[override]
        self, continuation: Callable[[Any], Awaitable[Any]], details: grpc.HandlerCallDetails
    ) -> Any:
        if not details.method.startswith(f"/{health.SERVICE_NAME}/"):
            header = next((value for key, value in details.invocation_metadata if key == KEY_HEADER), "")
            try:
                identify(str(header), self._keys)
            except Unauthenticated as error:
                return _refusal(str(error))
        return await continuation(details)


def _refusal(reason: str) -> Any:
    async def refuse(requests: Any, context: Context) -> None:
        logger.info("a call from %s got UNAUTHENTICATED", context.peer())
        await context.abort(grpc.StatusCode.UNAUTHENTICATED, reason)

    return grpc.stream_stream_rpc_method_handler(refuse)  # which suits a call of any kind
