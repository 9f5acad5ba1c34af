"""Which layers share a page table, and how many pages a sequence needs. It needs no JAX.

A chunked layer attends only within fixed blocks of positions, so it can give up each block that it has
finished. For that, the layers are dealt onto page tables with equally many on each, and all of one kind. A
page then has one size whichever table it is on, and one pool serves them all.
"""

import bisect
import dataclasses
from collections.abc import Sequence


@dataclasses.dataclass(frozen=True)
class Paging:
    page_size: int
    chunks: tuple[int | None, ...] = (None,)  # of each table; None keeps every page, as table 0 always does
    tables: tuple[int, ...] = ()  # of each layer; empty where there is only one

    @classmethod
    def of(cls, page_size: int, layer_chunks: Sequence[int | None]) -> "Paging":
        kinds = {
            chunk: [layer for layer, own in enumerate(layer_chunks) if own == chunk]
            for chunk in (None, *layer_chunks)
        }
        if len(kinds) == 1 or not kinds[None]:
            return cls(page_size)
        on_each = min(map(len, kinds.values()))
        chunks: list[int | None] = []
        tables: dict[int, int] = {}
        for chunk, layers in kinds.items():
            count = -(-len(layers) // on_each)
            tables |= {layer: len(chunks) + place % count for place, layer in enumerate(layers)}
            chunks += [chunk] * count
        return cls(page_size, tuple(chunks), tuple(tables[layer] for layer in range(len(layer_chunks))))

    def seats(self, layers: range) -> list[tuple[int, int]]:
        """The table and the array of each layer of a stage. Layers on different tables share an array."""
        taken, seats = [0] * len(self.chunks), []
        for layer in layers:
            table = self.tables[layer] if self.tables else 0
            seats.append((table, taken[table]))
            taken[table] += 1
        return seats

    def arrays(self, layers: range) -> int:
        return 1 + max(array for _, array in self.seats(layers))

    def span(self, table: int, position: int, length: int) -> range:
        """The entries of a table that a sequence needs while it is in the chunk of `position`."""
        chunk = self.chunks[table]
        first = position // chunk * chunk if chunk else 0
        stop = min(first + chunk, length) if chunk else length
        return range(first // self.page_size, -(-stop // self.page_size))

    def run_from(self, position: int, most: int) -> int:
        """The tokens that one step may take. It stays within a chunk, so that no table holds two."""
        return min([most, *(chunk - position % chunk for chunk in self.chunks if chunk)])

    def width(self, table: int, length: int) -> int:
        """The most pages that a table ever holds for a sequence."""
        whole, chunk = -(-length // self.page_size), self.chunks[table]
        return min(whole, -(-chunk // self.page_size) + (chunk % self.page_size > 0)) if chunk else whole

    def pages_for(self, length: int) -> int:
        return sum(self.width(table, length) for table in range(len(self.chunks)))

    def capacity(self, pages: int, sequences: int = 1) -> int:
        """The tokens that the pages hold, in so many sequences of one length."""
        each = max(pages, 0) // sequences
        fitting = bisect.bisect_right(
            range(1, each + 1), each, key=lambda n: self.pages_for(n * self.page_size)
        )
        return fitting * self.page_size * sequences
