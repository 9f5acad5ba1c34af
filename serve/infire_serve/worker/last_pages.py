"""Keeps the KV of a prompt's last page on a decode worker, for the request's other samples.

The prefix cache holds only whole pages. Without this, each sample would ask a prefill worker for the rest.
"""

import dataclasses
import threading
from collections import OrderedDict

from infire_jax.contracts.kv_transfer import Prefilled, PrefillJob
from infire_jax.rpc import worker_pb2 as pb

MOST_BYTES = 64 * 2**20


@dataclasses.dataclass(frozen=True)
class LastPage:
    """The whole answer to a job, with its one block as that travelled."""

    job: PrefillJob
    block: pb.KVBlock
    prefilled: Prefilled

    @property
    def size(self) -> int:
        return self.block.ByteSize() + 8 * len(self.job.token_ids)


class LastPages:
    """One page for each request that is open, within `MOST_BYTES` in all. Safe from any thread."""

    def __init__(self) -> None:
        self.size = 0
        self._requests: set[object] = set()
        self._pages: OrderedDict[object, LastPage] = OrderedDict()  # least recently used first
        self._lock = threading.Lock()

    def open(self, request: object) -> None:
        with self._lock:
            self._requests.add(request)

    def close(self, request: object) -> None:
        with self._lock:
            self._requests.discard(request)
            self._drop(request)

    def find(self, request: object, job: PrefillJob) -> LastPage | None:
        with self._lock:
            page = self._pages.get(request)
            if page is None or page.job != job:
                return None
            self._pages.move_to_end(request)
            return page

    def keep(self, request: object, page: LastPage) -> None:
        with self._lock:
            if request in self._requests:
                self._drop(request)
                self._pages[request] = page
                self.size += page.size
                while self.size > MOST_BYTES:
                    self._drop(next(iter(self._pages)))

    def _drop(self, request: object) -> None:
        if page := self._pages.pop(request, None):
            self.size -= page.size
