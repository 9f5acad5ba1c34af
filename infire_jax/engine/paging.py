"""Which layers share a page table, and how many pages a sequence needs. It needs no JAX.

A layer with a sliding window or with chunks can give up the pages that it no longer attends to. For that, the
layers are dealt onto page tables with equally many on each, and all with one `CacheSpec`. A page then has one
size whichever table it is on, and one pool serves them all.
"""

import bisect
import dataclasses
import functools
from collections.abc import Sequence

from infire_jax.contracts.cache_spec import FULL, CacheSpec

MOST_TABLES = 8  # about: each costs the host its own inputs in every step


@dataclasses.dataclass(frozen=True)
class Paging:
    page_size: int
    specs: tuple[CacheSpec, ...] = (FULL,)  # of each table
    tables: tuple[int, ...] = ()  # of each layer; empty where there is only one
    step_tokens: int = 1  # the most that a step computes of one sequence, which a window holds besides

    @classmethod
    def of(cls, page_size: int, layer_specs: Sequence[CacheSpec], step_tokens: int) -> "Paging":
        kinds = {
            spec: [layer for layer, own in enumerate(layer_specs) if own == spec]
            for spec in sorted(layer_specs, key=lambda spec: spec != FULL)
        }
        if len(kinds) == 1:
            return cls(page_size, tuple(kinds), (), step_tokens)
        on_each = max(min(map(len, kinds.values())), -(-len(layer_specs) // MOST_TABLES))
        specs: list[CacheSpec] = []
        tables: dict[int, int] = {}
        for spec, layers in kinds.items():
            count = -(-len(layers) // on_each)
            tables |= {layer: len(specs) + place % count for place, layer in enumerate(layers)}
            specs += [spec] * count
        if specs.count(FULL) * on_each >= len(layer_specs):  # unused places would cost more than is given up
            return cls(page_size, (FULL,), (), step_tokens)
        return cls(page_size, tuple(specs), tuple(tables[layer] for layer in sorted(tables)), step_tokens)

    def seats(self, layers: range) -> list[tuple[int, int]]:
        """The table and the array of each layer of a stage. Layers on different tables share an array."""
        taken, seats = [0] * len(self.specs), []
        for layer in layers:
            table = self.tables[layer] if self.tables else 0
            seats.append((table, taken[table]))
            taken[table] += 1
        return seats

    def arrays(self, layers: range) -> int:
        return 1 + max(array for _, array in self.seats(layers))

    def span(self, table: int, position: int, length: int) -> range:
        """The entries of a table that a sequence needs for a step that begins at `position`."""
        spec = self.specs[table]
        first = spec.first_seen(position)
        if spec.chunk:
            length = min(length, first + spec.chunk)
        elif spec.window:
            length = min(length, position + self.step_tokens)
        return range(first // self.page_size, -(-length // self.page_size))

    def run_from(self, position: int, most: int) -> int:
        """The tokens that one step may take: no more than every table's span has room for."""
        for spec in self.specs:
            if spec.chunk:
                most = min(most, spec.chunk - position % spec.chunk)
            elif spec.window:
                most = min(most, self.step_tokens)
        return most

    def is_relative(self, table: int) -> bool:
        """Whether the programs count a table's positions from the current chunk, which keeps it narrow.

        RoPE takes the positions of table 0. A window's start would depend on where a step begins, and with
        it the order of attention's sums.
        """
        return table > 0 and self.specs[table].chunk is not None

    def width(self, table: int, length: int) -> int:
        """The entries of a table as the programs take it."""
        return self._most_held(table, length) if self.is_relative(table) else -(-length // self.page_size)

    def pages_for(self, length: int) -> int:
        """The most pages that a sequence of this length holds at once."""
        return sum(self._most_held(table, length) for table in range(len(self.specs)))

    def longest(self, pages: int, limit: int) -> int:
        """The longest sequence, up to `limit`, that the pages suffice for."""
        return bisect.bisect_right(range(1, limit + 1), pages, key=self.pages_for)

    def pages_to_hold(self, tokens: int) -> int:
        """The size of a pool for so many tokens. A window saves nothing where they are short sequences."""
        return self._without_windows.pages_for(tokens)

    def capacity(self, pages: int, sequences: int = 1) -> int:
        """The tokens that the pages hold, in so many sequences of one length: `pages_to_hold` inverted."""
        each = max(pages, 0) // sequences
        return self._without_windows.longest(each, each * self.page_size) * sequences

    @functools.cached_property
    def _without_windows(self) -> "Paging":
        # Chunks count as they are only beside a full table, or no pool would grow beyond one chunk.
        specs = tuple(spec if spec.chunk and FULL in self.specs else FULL for spec in self.specs)
        return dataclasses.replace(self, specs=specs)

    def _most_held(self, table: int, length: int) -> int:
        spec, size = self.specs[table], self.page_size
        whole = -(-length // size)
        if spec.chunk:
            return min(whole, -(-spec.chunk // size) + (spec.chunk % size > 0))
        if spec.window:  # its first position may be a page's last
            return min(whole, 1 + -(-(spec.window + self.step_tokens - 2) // size))
        return whole
