"""The hosts of one engine, as one of them sees them. A single host is a group of one."""

import contextlib
import queue
import socket
import threading
from collections.abc import Callable, Collection, Mapping
from typing import Any

from infire_jax.distributed import messages
from infire_jax.errors import ConfigError, Unavailable

HEARTBEAT_SECONDS = 1.0
SILENCE_SECONDS = 15.0  # after which a host counts as lost: it froze, or its network did


class Hosts:
    """A group of hosts.

    One host's messages on a channel arrive in order; once any is lost, every wait fails.
    """

    def __init__(self, rank: int = 0, links: Mapping[int, socket.socket] | None = None) -> None:
        self._links = dict(links or {})
        self.rank, self.count = rank, len(self._links) + 1
        self.failure: Exception | None = None
        self._sending = {peer: threading.Lock() for peer in self._links}
        self._lock = threading.Lock()
        self._inboxes: dict[tuple[int, str], queue.SimpleQueue[Any]] = {}
        self._subscribers: dict[str, Callable[[Any], object]] = {}
        self._mourners: list[Callable[[Exception], object]] = []
        self._over = threading.Event()
        for peer, link in self._links.items():
            link.settimeout(SILENCE_SECONDS)
            for task in (self._listen, self._beat):
                threading.Thread(target=task, args=(peer,), name="infire-link", daemon=True).start()

    def send(self, rank: int, channel: str, message: Any) -> None:
        if rank == self.rank:
            self._deliver(rank, channel, message)
        else:
            self._write(rank, messages.pack([channel, message]))

    def broadcast(self, channel: str, message: Any) -> None:
        """Send to all the other hosts."""
        data = messages.pack([channel, message]) if self._links else b""
        for peer in self._links:
            self._write(peer, data)

    def receive(self, rank: int, channel: str) -> Any:
        inbox = self._inbox(rank, channel)
        if isinstance(message := inbox.get(), Exception):
            inbox.put(message)
            raise message
        return message

    def subscribe(self, channel: str, take: Callable[[Any], object]) -> None:
        """Have a channel's messages delivered as they arrive, on any thread."""
        self._subscribers[channel] = take

    def gather(self, value: Any, ranks: Collection[int] | None = None) -> list[Any]:
        """The values of the given hosts, by default all. Each of them makes the same call."""
        ranks = range(self.count) if ranks is None else sorted(ranks)
        for rank in ranks:
            self.send(rank, "gather", value)
        return [self.receive(rank, "gather") for rank in ranks]

    def require_same(self, settings: Mapping[str, str]) -> None:
        first, *others = self.gather(settings)
        for rank, theirs in enumerate(others, 1):
            for name, value in first.items():
                if theirs.get(name) != value:
                    raise ConfigError(
                        f"the hosts differ in {name}: host 0 has {value}, and host {rank} has"
                        f" {theirs.get(name)}; start each with the same model and options"
                    )

    def on_failure(self, mourn: Callable[[Exception], object]) -> None:
        with self._lock:
            self._mourners.append(mourn)
            failure = self.failure
        if failure:
            mourn(failure)

    def fail(self, error: Exception) -> None:
        """End every wait here, and tell the others why."""
        with self._lock:
            if self.failure:
                return
            self.failure, mourners = error, list(self._mourners)
            for inbox in self._inboxes.values():
                inbox.put(error)
        self._part(None if isinstance(error, Dismissed) else str(error))
        for mourn in mourners:
            mourn(error)

    def close(self, error: Exception | None = None) -> None:
        """Leave the group. With no error, rank 0 stops the others in good order; any other counts as lost."""
        self._mourners.clear()
        self._subscribers.clear()
        willingly = Unavailable("it was told to stop") if self.rank else Dismissed("the engine was closed")
        self.fail(error or willingly)

    def _part(self, reason: str | None) -> None:
        self._over.set()
        for peer, link in self._links.items():
            if self._sending[peer].acquire(timeout=HEARTBEAT_SECONDS):  # or a write to it is stuck
                with contextlib.suppress(OSError):
                    link.sendall(messages.pack(["farewell", reason]))
                self._sending[peer].release()
            with contextlib.suppress(OSError):
                link.shutdown(socket.SHUT_WR)

    def _inbox(self, rank: int, channel: str) -> queue.SimpleQueue[Any]:
        with self._lock:
            if (rank, channel) not in self._inboxes:
                self._inboxes[rank, channel] = queue.SimpleQueue()
                if self.failure:
                    self._inboxes[rank, channel].put(self.failure)
            return self._inboxes[rank, channel]

    def _deliver(self, rank: int, channel: str, message: Any) -> None:
        (self._subscribers.get(channel) or self._inbox(rank, channel).put)(message)

    def _write(self, peer: int, data: bytes) -> None:
        # A failure shows at the next `receive`. The link's reader reports it, as it may learn why.
        with self._sending[peer]:
            try:
                self._links[peer].sendall(data)
            except OSError:
                with contextlib.suppress(OSError):  # nothing may follow half a message
                    self._links[peer].shutdown(socket.SHUT_RDWR)

    def _beat(self, peer: int) -> None:
        while not self._over.wait(HEARTBEAT_SECONDS):
            self.send(peer, "heartbeat", None)

    def _listen(self, peer: int) -> None:
        stream = self._links[peer].makefile("rb")

        def read(size: int) -> bytes:
            if len(data := stream.read(size)) < size:
                raise ConnectionError("its connection closed")
            return data

        try:
            while True:
                channel, message = messages.unpack(read)
                if channel == "farewell":
                    break
                if channel != "heartbeat":
                    self._deliver(peer, channel, message)
            if message is None:
                self.fail(Dismissed("host 0 stopped"))
            else:
                self.fail(Unavailable(f"host {peer} stopped: {message}"))
        except TimeoutError:
            self.fail(Unavailable(f"host {peer} was lost: it was silent for {SILENCE_SECONDS:.0f} s"))
        except Exception as error:
            self.fail(Unavailable(f"host {peer} was lost: {error}"))


class Dismissed(Unavailable):
    """Rank 0 has stopped, in good order."""
