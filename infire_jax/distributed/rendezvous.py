"""The rendezvous: finds the other hosts, and links every pair.

They meet on the coordinator's port before JAX takes it over, since JAX answers a host that is missing or
does not fit by aborting the process.
"""

import contextlib
import logging
import secrets
import socket
import time

from infire_jax import addresses
from infire_jax.distributed.group import Hosts
from infire_jax.distributed.handshake import HANDSHAKE_SECONDS, callers, hear, say, shake_hands
from infire_jax.errors import ConfigError

logger = logging.getLogger("infire_jax")

RENDEZVOUS_SECONDS = 600


def meet(coordinator: str, count: int, rank: int, key: str | None = None) -> tuple[Hosts, str]:
    """The group, and the address by which this host reaches the coordinator. It listens on no other."""
    host, port = parse(coordinator, count, rank)
    deadline = time.monotonic() + RENDEZVOUS_SECONDS
    try:
        if rank == 0:
            links = convene(host, port, count, key or "", deadline)
        else:
            links = attend(host, port, count, rank, key or "", deadline)
    except ConfigError:
        raise
    except (OSError, ValueError) as error:
        raise ConfigError(f"host {rank} cannot link to the other hosts: {error}") from None
    for link in links.values():
        link.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return Hosts(rank, links), links[0 if rank else 1].getsockname()[0]


def parse(coordinator: str, count: int, rank: int) -> tuple[str, int]:
    host, port = addresses.split(coordinator, "the coordinator")
    if host in ("0.0.0.0", "::"):
        raise ConfigError(f"the coordinator must be an address that the other hosts can reach, not {host}")
    if count < 2:
        raise ConfigError(f"the number of hosts is {count}, but must be at least 2")
    if not 0 <= rank < count:
        raise ConfigError(f"the host's rank is {rank}; choose from 0 to {count - 1}")
    return host, port


def convene(host: str, port: int, count: int, key: str, deadline: float) -> dict[int, socket.socket]:
    """Rank 0's part of the rendezvous: hear from every host, and tell them where to find each other."""
    links: dict[int, socket.socket] = {}
    peers, refusal = {}, None
    with listen(host, port) as server:
        logger.info("host 0 of %d: waiting for the others on %s:%d", count, *server.getsockname()[:2])
        for link, hello in callers(server, key, deadline):
            if hello.get("count") != count:
                refusal = (
                    f"host 0 expects {count} hosts, but host {hello['rank']} expects {hello.get('count')}"
                )
            elif hello["rank"] in links:
                refusal = f"two hosts have the rank {hello['rank']}"
            links[-1 if refusal else hello["rank"]], peers[hello["rank"]] = link, hello.get("door")
            if refusal or len(links) == count - 1:
                break
        else:
            missing = ", ".join(str(rank) for rank in range(1, count) if rank not in links)
            refusal = f"after {RENDEZVOUS_SECONDS} s there is still no host of rank {missing}"
    answer = {"refusal": refusal, "meeting": secrets.token_hex(), "doors": peers}
    for link in links.values():
        with contextlib.suppress(OSError):  # one that has left is missed as soon as the group exists
            say(link, answer)
    if refusal:
        raise ConfigError(refusal)
    return links


def attend(
    host: str, port: int, count: int, rank: int, key: str, deadline: float
) -> dict[int, socket.socket]:
    """Another rank's part of the rendezvous: call the hosts before it, and accept those after it."""
    logger.info("host %d of %d: waiting for the coordinator on %s:%d", rank, count, host, port)
    links = {0: call(host, port, deadline)}
    with listen(links[0].getsockname()[0], 0) as server:
        try:
            shake_hands(links[0], key, {"rank": rank, "count": count, "door": server.getsockname()[:2]})
            answer = hear(links[0], RENDEZVOUS_SECONDS + HANDSHAKE_SECONDS)
        except ConfigError:
            raise
        except ValueError:
            raise ConfigError(f"{host}:{port} is not, or no longer, waiting for hosts") from None
        if answer["refusal"]:
            raise ConfigError(answer["refusal"])
        key += answer["meeting"]  # so that a host of another rendezvous is a stranger too
        for peer in range(1, rank):
            links[peer] = socket.create_connection(tuple(answer["doors"][str(peer)]), HANDSHAKE_SECONDS)
            shake_hands(links[peer], key, {"rank": rank})
        later = callers(server, key, time.monotonic() + 2 * HANDSHAKE_SECONDS)
        while len(links) < count - 1:
            link, hello = next(later, (None, {}))
            if link is None:
                raise TimeoutError("a later host did not call")
            links[hello["rank"]] = link
    return links


def listen(host: str, port: int) -> socket.socket:
    first, *others = addresses.listen(host, port)
    for other in others:
        other.close()
    return first


def call(host: str, port: int, deadline: float) -> socket.socket:
    while True:
        try:
            return socket.create_connection((host, port), HANDSHAKE_SECONDS)
        except (OSError, UnicodeError) as error:
            if time.monotonic() > deadline or isinstance(error, UnicodeError):
                raise ConfigError(f"cannot reach the coordinator on {host}:{port}: {error}") from None
            time.sleep(0.2)
