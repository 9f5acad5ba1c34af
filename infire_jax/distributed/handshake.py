"""The handshake on a link between hosts. Each end proves that it has the key, which never travels."""

import hmac
import json
import logging
import secrets
import socket
import time
from collections.abc import Iterator
from typing import Any

from infire_jax.errors import ConfigError

logger = logging.getLogger("infire_jax")

HANDSHAKE_SECONDS = 5
PATIENCE_SECONDS = 60  # for a host that calls others first
LONGEST_LINE = 1 << 16


def shake_hands(link: socket.socket, key: str, hello: dict[str, Any]) -> None:
    """The caller's half of the handshake. It proves itself first, so a stranger gets nothing to crack."""
    challenge, ours = hear(link, PATIENCE_SECONDS).get("challenge"), secrets.token_hex()
    say(link, {**hello, "proof": proof(key, "caller", challenge), "challenge": ours})
    if not proves(hear(link, HANDSHAKE_SECONDS), key, "called", ours):
        raise ConfigError("the hosts differ in their API key; start each with the same")


def callers(
    server: socket.socket, key: str, deadline: float
) -> Iterator[tuple[socket.socket, dict[str, Any]]]:
    """Accept the hosts that name a rank and have the key. Others, such as health probes, are dropped."""
    while (left := deadline - time.monotonic()) > 0:
        server.settimeout(left)
        try:
            link, (origin, *_) = server.accept()
        except OSError:
            continue
        if hello := welcome(link, key, origin):
            yield link, hello
        else:
            link.close()


def welcome(link: socket.socket, key: str, origin: str) -> dict[str, Any] | None:
    try:
        say(link, {"challenge": (ours := secrets.token_hex())})
        if type((hello := hear(link, HANDSHAKE_SECONDS)).get("rank")) is not int:
            return None
        if not proves(hello, key, "caller", ours):
            logger.warning("a host at %s was turned away: it has another API key", origin)
            say(link, {})
            return None
        say(link, {"proof": proof(key, "called", hello.get("challenge"))})
    except (OSError, ValueError, RecursionError):
        return None
    return hello


def proof(key: str, role: str, challenge: Any) -> str:
    return hmac.new(key.encode(), json.dumps([role, challenge]).encode(), "sha256").hexdigest()


def proves(message: dict[str, Any], key: str, role: str, challenge: str) -> bool:
    return hmac.compare_digest(ascii(message.get("proof")), ascii(proof(key, role, challenge)))


def say(link: socket.socket, message: dict[str, Any]) -> None:
    link.sendall(json.dumps(message).encode() + b"\n")


def hear(link: socket.socket, seconds: float) -> dict[str, Any]:
    link.settimeout(seconds)
    with link.makefile("rb", buffering=0) as stream:  # unbuffered, since the group's messages follow
        message = json.loads(stream.readline(LONGEST_LINE))
    if not isinstance(message, dict):
        raise ValueError(message)
    return message
