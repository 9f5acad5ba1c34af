"""Addresses, and the settings of every gRPC connection: callers' and those between a router and workers."""

import re
from typing import Any

import grpc

from infire_jax.errors import ConfigError
from infire_jax.rpc.wire import MAX_REQUEST_BYTES

CALLER_PING_MS = 30_000  # so that a call to or from a vanished host ends
# gRPC answers a ping without Python, so a busy worker does, and a frozen or unplugged one does not.
WORKER_PING_MS = 2_000
WORKER_PATIENCE_MS = 5_000

_CHANNEL = (
    ("grpc.max_receive_message_length", -1),
    ("grpc.min_reconnect_backoff_ms", 5000),  # gRPC's name for how long a silent host is given to connect
    ("grpc.max_reconnect_backoff_ms", 1000),  # so that a restarted server is found again soon
    ("grpc.use_local_subchannel_pool", 1),  # so that a new channel does not inherit another's backoff
    ("grpc.http2.max_pings_without_data", 0),
)
_SERVER = (
    ("grpc.so_reuseport", 0),  # or a second server on the same port would quietly take half of the calls
    ("grpc.max_receive_message_length", MAX_REQUEST_BYTES),
    ("grpc.http2.max_pings_without_data", 0),
    ("grpc.http2.min_ping_interval_without_data_ms", WORKER_PING_MS // 3),
)
_CALLER_PINGS = (("grpc.keepalive_time_ms", CALLER_PING_MS),)
_WORKER_PINGS = (
    ("grpc.keepalive_time_ms", WORKER_PING_MS),
    ("grpc.keepalive_timeout_ms", WORKER_PATIENCE_MS),
    ("grpc.http2.ping_timeout_ms", WORKER_PATIENCE_MS),
)
_TO_WORKER = (*_CHANNEL, *_WORKER_PINGS, ("grpc.enable_http_proxy", 0))  # a proxy is set for downloads

CLIENT_OPTIONS = (*_CHANNEL, *_CALLER_PINGS)
SERVER_OPTIONS = (*_SERVER, *_CALLER_PINGS)
WORKER_OPTIONS = (*_SERVER, *_WORKER_PINGS)


def check_address(address: Any) -> str:
    match = isinstance(address, str) and re.fullmatch(r"[^/\s]+:([0-9]{1,5})", address)
    if not match or not 0 < int(match[1]) < 2**16:
        raise ConfigError(f"a server's address is HOST:PORT, such as 127.0.0.1:50051, not {address!r}")
    return str(address)


def worker_channel(address: str) -> grpc.Channel:
    return grpc.insecure_channel(_target(address), _TO_WORKER)


def async_worker_channel(address: str) -> grpc.aio.Channel:
    return grpc.aio.insecure_channel(_target(address), _TO_WORKER)


def _target(address: str) -> str:
    """With a scheme, or gRPC would take a host such as "unix" for one."""
    return f"dns:///{check_address(address)}"
