"""The pages of a model with recurrent layers: one live state for each sequence, and a few snapshots.

A state cannot be cut back, so a cached prefix serves only up to a snapshot. Nothing is copied to make one: a
chunk ends there, the pages that it wrote go to the prefix cache, and the next chunk reads them and writes to
new ones.
"""

from infire_jax.scheduler.cache_groups import CacheGroups
from infire_jax.scheduler.kv_cache_manager import KVCacheManager
from infire_jax.scheduler.pages import PageAllocator
from infire_jax.scheduler.sequence import Sequence, State, StateRun

# A chat's next turn may differ in so many of a prompt's last tokens, as where a template drops `<think>\n`.
UNSTABLE_TOKENS = 8


def manager_for(allocator: PageAllocator, groups: CacheGroups) -> KVCacheManager:
    return (RecurrentCacheManager if groups.state else KVCacheManager)(allocator, groups)


class RecurrentCacheManager(KVCacheManager):
    """A prompt leaves at most two snapshots: near its end, and where it branches off the cached pages."""

    def __init__(self, allocator: PageAllocator, groups: CacheGroups) -> None:
        super().__init__(allocator, groups)
        self._open: dict[Sequence, State] = {}

    def open(self, sequence: Sequence, reusable: int, spare: int) -> bool:
        """Also fails while another sequence is about to make a snapshot that would save this one work."""
        size = self.groups.page_size
        if sequence.connector:  # its state comes with the last block of KV, so there must be one
            most = max(min(reusable, sequence.length - 2), 0) // size
            return self._open_at(sequence, self._cached(sequence, most), [], spare)
        matched = cached = self._cached(sequence, reusable // size)
        while (found := self._last_snapshot(sequence, cached)) < cached:
            cached = self._cached(sequence, found)
        if self._is_coming(sequence, range(cached + 1, reusable // size + 1)):
            return False
        if not self._open_at(sequence, cached, self._snapshot(sequence, cached), spare):
            # With no other sequence to wait for, it does without a snapshot for which there is no room.
            return bool(cached) and not spare and self._open_at(sequence, 0, [], spare)
        if self.groups.pages_for(sequence.length) + self.groups.state_pages <= self.allocator.pages:
            end = (sequence.prompt_length - UNSTABLE_TOKENS) // size
            # A chat's next turn matches up to a page and the unstable tokens beyond its snapshot: no branch.
            branches = (matched - cached - 1) * size >= UNSTABLE_TOKENS
            stops = [matched, end] if branches and matched < end else [end]
            self._open[sequence].stops = [
                stop for stop in stops if stop > cached and not self._snapshot(sequence, stop)
            ]
        return True

    def run_length(self, sequence: Sequence, most: int) -> int:
        if stops := self._open[sequence].stops:
            most = min(most, stops[0] * self.groups.page_size - sequence.computed)
        return super().run_length(sequence, most)

    def run(self, sequence: Sequence, positions: range) -> StateRun:
        """Where a chunk reads and writes the state. Call it once all of the step's pages have been taken.

        Only then can no other chunk of the step get this one's source to write to, or its target to read.
        """
        state, size = self._open[sequence], self.groups.page_size
        run = StateRun(state.source or state.pages, state.pages, len(positions))
        if state.source:
            self.allocator.release(state.source)
            state.source = []
        while state.stops and state.stops[0] * size <= positions.stop:
            if (stop := state.stops.pop(0)) * size == positions.stop:
                self._keep_snapshot(sequence, stop)
        return run

    def reserve(self, sequence: Sequence, count: int, spare: int) -> int:
        """Accepted drafts are fed again with the token after them, so one run must hold that too."""
        count = self.groups.run_from(sequence.computed - 1, 2 + count) - 2
        return super().reserve(sequence, count, spare) if count > 0 else 0

    def close(self, sequence: Sequence) -> None:
        if (state := self._open.pop(sequence, None)) is None:
            return
        if state.snapshots:  # it may have recomputed pages that were cached then, and are no longer
            sequence.published = 0
            self.publish(sequence)
        super().close(sequence)
        self.allocator.release(state.pages + state.source)
        sequence.state, sequence.replayed = None, 0
        # A snapshot has been idle since the prompt. It is to stay as long as the pages that lead up to it.
        for stop in reversed(state.snapshots):
            self.allocator.refresh(self._snapshot_keys(sequence, stop))
            for table in self._tables:
                first = self._span(sequence, table, stop).start
                self.allocator.refresh(self._keys(sequence, table, first, stop))

    def _open_at(self, sequence: Sequence, cached: int, snapshot: list[int], spare: int) -> bool:
        """Beside other sequences it leaves room for a snapshot, or a busy engine would never keep one."""
        count = self.groups.state_pages
        room = count if spare and not (snapshot or sequence.connector) else 0
        self.allocator.acquire(0, snapshot)
        if not self._take(sequence, cached, count + room + spare * len(self._tables)):
            self.allocator.release(snapshot)
            return False
        pages = self.allocator.acquire(count)
        assert pages is not None
        sequence.state = self._open[sequence] = State(pages, snapshot, [cached] if snapshot else [])
        return True

    def _keep_snapshot(self, sequence: Sequence, stop: int) -> None:
        state, others = self._open[sequence], len(self._open) - 1
        if pages := self.allocator.acquire(len(state.pages), spare=others * len(self._tables)):
            for page, key in zip(state.pages, self._snapshot_keys(sequence, stop), strict=True):
                self.allocator.publish(page, key)
            state.source, state.pages = state.pages, pages
            state.snapshots.append(stop)

    def _is_coming(self, sequence: Sequence, useful: range) -> bool:
        return any(
            stop in useful and self._key(other, stop) == self._key(sequence, stop)
            for other, state in self._open.items()
            for stop in state.stops
        )

    def _last_snapshot(self, sequence: Sequence, most: int) -> int:
        return next((stop for stop in range(most, 0, -1) if self._snapshot(sequence, stop)), 0)

    def _snapshot(self, sequence: Sequence, stop: int) -> list[int]:
        """The pages of the state after `stop` pages of tokens, if all of them are cached."""
        if not stop or not self.allocator.cached(self._snapshot_keys(sequence, stop, 1)):
            return []
        found = self.allocator.cached(self._snapshot_keys(sequence, stop))
        return found if len(found) == self.groups.state_pages else []

    def _snapshot_keys(self, sequence: Sequence, stop: int, count: int = 0) -> list[bytes]:
        """They are longer than the keys of any table's pages."""
        key = self._key(sequence, stop)
        return [key + piece.to_bytes(4) for piece in range(count or self.groups.state_pages)]

    def _key(self, sequence: Sequence, stop: int) -> bytes:
        return self._keys(sequence, 0, stop - 1, stop)[0]
