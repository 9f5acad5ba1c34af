"""The prefill workers that a decode worker may connect to: those of its own command line, and no other."""

import contextlib
import dataclasses
import threading
from collections.abc import Iterator, Sequence
from typing import Any

import grpc

from infire_jax import addresses
from infire_jax.errors import InvalidRequest
from infire_jax.rpc import links, worker_pb2_grpc
from infire_jax.rpc import worker_pb2 as pb
from infire_jax.rpc.credentials import Credentials


@dataclasses.dataclass(eq=False)
class _Connection:
    channel: grpc.Channel
    users: int = 0

    def __post_init__(self) -> None:
        self.stub = worker_pb2_grpc.WorkerStub(self.channel)


class Sources:
    """The connections to the allowed prefill workers. Safe from any thread."""

    def __init__(self, allowed: Sequence[str] = (), credentials: Credentials | None = None) -> None:
        self.allowed = [addresses.check(address) for address in allowed]
        self._credentials = credentials or Credentials()
        self._current: dict[str, _Connection] = {}
        self._lock = threading.Lock()

    def check(self, address: str) -> str:
        if address not in self.allowed:
            raise InvalidRequest("this worker connects only to the addresses of its own --prefill flags")
        return address

    @contextlib.contextmanager
    def prefill(self, address: str, job: pb.PrefillRequest) -> Iterator[Any]:
        """Open a call. A channel that failed is dropped: its backoff would refuse a restarted worker."""
        self.check(address)
        with self._lock:
            if address not in self._current:
                self._current[address] = _Connection(links.worker_channel(address, self._credentials))
            connection = self._current[address]
            connection.users += 1
        failed = False
        try:
            yield connection.stub.Prefill(job, metadata=self._credentials.metadata)
        except grpc.RpcError as error:
            failed = error.code() != grpc.StatusCode.CANCELLED
            raise
        finally:
            with self._lock:
                connection.users -= 1
                if failed and self._current.get(address) is connection:
                    del self._current[address]
                unused = not connection.users and self._current.get(address) is not connection
            if unused:
                connection.channel.close()

    def close(self) -> None:
        """Close the idle channels. Those in use close when their transfers end."""
        with self._lock:
            idle = [connection for connection in self._current.values() if not connection.users]
            self._current.clear()
        for connection in idle:
            connection.channel.close()
