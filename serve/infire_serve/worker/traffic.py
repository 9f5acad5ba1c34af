"""Counts the KV that a worker moves."""

import threading

from infire_jax.contracts.kv_transfer import KVLayout
from infire_jax.rpc import worker_pb2 as pb
from infire_serve.worker.packing import plain_bytes


class Traffic:
    def __init__(self, layout: KVLayout) -> None:
        self.kv_bytes = self.wire_bytes = 0
        self._layout, self._lock = layout, threading.Lock()

    def count(self, block: pb.KVBlock) -> int:
        """Count a block, and return its size on the wire."""
        size = sum(map(len, block.pieces))
        with self._lock:
            self.kv_bytes += plain_bytes(self._layout, block)
            self.wire_bytes += size
        return size
