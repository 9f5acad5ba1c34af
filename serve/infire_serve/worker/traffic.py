"""Counts the KV that a worker moves."""

import threading

from infire_jax.rpc import worker_pb2 as pb


class Traffic:
    def __init__(self, token_bytes: int) -> None:
        self.kv_bytes = self.wire_bytes = 0
        self._token_bytes, self._lock = token_bytes, threading.Lock()

    def count(self, block: pb.KVBlock) -> int:
        """Returns its size on the wire."""
        size = sum(map(len, block.pieces))
        with self._lock:
            self.kv_bytes += (block.stop - block.start) * self._token_bytes
            self.wire_bytes += size
        return size
