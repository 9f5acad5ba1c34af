"""Starts `jax.distributed`, and links every pair of hosts.

Left alone, the coordinator listens on every interface, and gloo and NCCL on one of their own choice. Here
each host listens only on the address by which it reaches the coordinator.
"""

import contextlib
import hmac
import logging
import os
import secrets
import socket
import time

import jax
import psutil
from jax._src import distributed, xla_bridge
from jax._src.lib import _jax

from infire_jax.errors import ConfigError
from infire_jax.hosts.group import Hosts

log = logging.getLogger("infire_jax")

MEETING_SECONDS = 600
# A missed heartbeat makes JAX abort every process. Our own links notice a loss, and rank 0 outlives it.
JAX_HEARTBEAT_SECONDS = 10**8
KEY_BYTES = 16


def meet(coordinator: str, count: int, rank: int) -> Hosts:
    """Call it before JAX first looks for devices. The process must end with `os._exit`, since JAX's own
    shutdown waits for every host."""
    host, port = parse(coordinator, count, rank)
    deadline = time.monotonic() + MEETING_SECONDS
    if rank == 0:
        with listen(host, port) as probe:
            own = probe.getsockname()[0]
        log.info("host 0 of %d: waiting for the others on %s", count, coordinator)
    else:
        log.info("host %d of %d: waiting for the coordinator on %s", rank, count, coordinator)
        own = wait_for(host, port, deadline)
    if own in ("0.0.0.0", "::"):
        raise ConfigError(f"the coordinator must be an address that the other hosts can reach, not {host}")

    confine_collectives(own)
    jax.config.update("jax_enable_preemption_service", False)  # it would take over SIGTERM
    jax.distributed.initialize(
        coordinator,
        count,
        rank,
        cluster_detection_method="deactivate",
        initialization_timeout=MEETING_SECONDS,
        heartbeat_timeout_seconds=JAX_HEARTBEAT_SECONDS,
        coordinator_bind_address=f"[{own}]:{port}" if ":" in own else f"{own}:{port}",
    )
    try:
        return Hosts(rank, link(own, count, rank))
    except (OSError, RuntimeError) as error:
        raise ConfigError(f"host {rank} cannot link to the other hosts: {error}") from None


def parse(coordinator: str, count: int, rank: int) -> tuple[str, int]:
    host, _, port = coordinator.rpartition(":")
    if not (host and port.isdecimal() and 0 < int(port) < 2**16):
        raise ConfigError(f"the coordinator is {coordinator!r}, but must be HOST:PORT")
    if count < 2:
        raise ConfigError(f"the number of hosts is {count}, but must be at least 2")
    if not 0 <= rank < count:
        raise ConfigError(f"the host's rank is {rank}; choose from 0 to {count - 1}")
    return host.strip("[]"), int(port)


def listen(host: str, port: int) -> socket.socket:
    try:
        family, _, _, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        return socket.create_server(address, family=family)
    except (OSError, UnicodeError) as error:
        raise ConfigError(f"cannot listen on {host}:{port}: {error}") from None


def wait_for(host: str, port: int, deadline: float) -> str:
    """This host's address on the way to the coordinator. JAX's own wait cannot be interrupted."""
    while True:
        try:
            with socket.create_connection((host, port), timeout=5) as probe:
                return probe.getsockname()[0]
        except (OSError, UnicodeError) as error:
            if time.monotonic() > deadline or isinstance(error, UnicodeError):
                raise ConfigError(f"cannot reach the coordinator on {host}:{port}: {error}") from None
            time.sleep(0.2)


def confine_collectives(own: str) -> None:
    def cpu_client() -> object:
        client = distributed.global_state.client
        assert client is not None
        return xla_bridge.make_cpu_client(_jax.make_gloo_tcp_collectives(client, hostname=own))

    # JAX has no public way to give gloo an address.
    xla_bridge.register_backend_factory("cpu", cpu_client, priority=0, fail_quietly=False)  # type: ignore[arg-type]
    for interface, addresses in psutil.net_if_addrs().items():
        if any(entry.address == own for entry in addresses):
            os.environ.setdefault("NCCL_SOCKET_IFNAME", f"={interface}")
    # Shared autotuning waits for every host to compile the same program, and stages differ.
    os.environ["XLA_FLAGS"] = f"{os.environ.get('XLA_FLAGS', '')} --xla_gpu_shard_autotuning=false".strip()


def link(own: str, count: int, rank: int) -> dict[int, socket.socket]:
    """Each host calls those before it, with a key that it has from the coordinator. Then nothing listens."""
    store, links, key = distributed.global_state.client, {}, secrets.token_bytes(KEY_BYTES)
    assert store is not None
    with listen(own, 0) as door:
        store.key_value_set(f"infire/{rank}", f"{own} {door.getsockname()[1]} {key.hex()}")
        for peer in range(rank):
            host, port, theirs = store.blocking_key_value_get(f"infire/{peer}", 60_000).split()
            links[peer] = socket.create_connection((host, int(port)), timeout=60)
            links[peer].sendall(bytes.fromhex(theirs) + rank.to_bytes(4))
        door.settimeout(60)
        while len(links) < count - 1:
            caller, greeting = door.accept()[0], b""
            caller.settimeout(5)
            with contextlib.suppress(OSError):
                greeting = caller.recv(KEY_BYTES + 4, socket.MSG_WAITALL)
            if hmac.compare_digest(greeting[:KEY_BYTES], key):
                links[int.from_bytes(greeting[KEY_BYTES:])] = caller
            else:
                caller.close()
    for each in links.values():
        each.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return links
