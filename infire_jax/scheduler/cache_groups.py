"""Which layers share a page table, where their pages lie, and how many a sequence needs. It needs no JAX.

Layers with one `CacheSpec` are dealt onto page tables, so that each table fills about equally many of the
pool's arrays. A page then has one size whichever table it is on, and one pool serves them all. Where layers'
own pages differ in size, an array's page is a multiple of each, and holds several of the smaller ones.
"""

import bisect
import collections
import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from infire_jax.contracts.cache_spec import FULL, CacheSpec

MOST_TABLES = 8  # about: each costs the host its own inputs in every step


class Placement(NamedTuple):
    """Where a layer's pages lie in a stage: each page of `array` has `places` of them, and one is its own."""

    table: int
    array: int
    place: int = 0
    places: int = 1

    def entries(self, pages: Any) -> Any:
        """A table's pages, numbered as in an array of this layer's pages."""
        return pages * self.places + self.place


class PagedLayer(NamedTuple):
    table: int
    places: int  # how many of its pages an array's page holds
    source: int | None


@dataclasses.dataclass(frozen=True)
class CacheGroups:
    page_size: int
    specs: tuple[CacheSpec, ...] = (FULL,)  # of each table
    layers: tuple[PagedLayer, ...] = ()
    step_tokens: int = 1  # the most that a step computes of one sequence, which a window holds besides
    page_bytes: int = 0  # in one array, on one device

    @classmethod
    def of(
        cls, page_size: int, specs: Sequence[CacheSpec], step_tokens: int, sizes: Sequence[int] = ()
    ) -> "CacheGroups":
        """The groups of layers with these specs, and with pages of `sizes` bytes, by default equal."""
        sizes = sizes or [4] * len(specs)
        common = math.lcm(4, *(size for spec, size in zip(specs, sizes, strict=True) if not spec.state))
        page_bytes = -(-max(sizes) // common) * common
        places = [
            next(count for count in range(page_bytes // size, 0, -1) if page_bytes // 4 % count == 0)
            for size in sizes
        ]
        owners = {layer: spec for layer, spec in enumerate(specs) if spec.source is None}
        if _keeps_everything(owners):
            owners = dict.fromkeys(owners, FULL)
        kinds, tables, _ = _deal(owners, places)
        layers = tuple(
            PagedLayer(tables[layer if spec.source is None else spec.source], places[layer], spec.source)
            for layer, spec in enumerate(specs)
        )
        return cls(page_size, kinds, layers, step_tokens, page_bytes)

    def placements(self, layers: range) -> list[Placement]:
        """The placement of each layer of a stage. Layers on different tables share an array."""
        found: list[Placement] = []
        arrays, last = [0] * len(self.specs), dict[tuple[int, int], Placement]()
        for table, places, source in self.layers[layers.start : layers.stop]:
            if source is not None:
                found.append(found[source - layers.start])
                continue
            if (before := last.get((table, places))) and before.place + 1 < places:
                found.append(before._replace(place=before.place + 1))
            else:
                found.append(Placement(table, arrays[table], 0, places))
                arrays[table] += 1
            last[table, places] = found[-1]
        return found

    def arrays(self, layers: range) -> int:
        return 1 + max(each.array for each in self.placements(layers))

    def stage_page_bytes(self, layers: range) -> int:
        """What one more page takes on each device of a stage."""
        return self.page_bytes * self.arrays(layers)

    def span(self, table: int, position: int, length: int) -> range:
        """The entries of a table that a sequence needs for a step that begins at `position`."""
        spec = self.specs[table]
        first = spec.first_seen(position)
        if spec.chunk:
            length = min(length, first + spec.chunk)
        elif spec.sliding:
            length = min(length, position + self.step_tokens)
        return range(first // self.page_size, -(-length // self.page_size))

    def next_change(self, table: int, span: range) -> int:
        """The first position at which a token may need other entries of a table than this span."""
        spec, end = self.specs[table], span.stop * self.page_size
        if spec.chunk:
            return min(end, spec.first_seen(end - self.page_size) + spec.chunk)
        return min(end, (span.start + 1) * self.page_size + spec.sliding - 1) if spec.sliding else end

    def run_from(self, position: int, most: int) -> int:
        """The tokens that one step may take: no more than every table's span has room for."""
        for spec in self.specs:
            if spec.chunk:
                most = min(most, spec.chunk - position % spec.chunk)
            elif spec.sliding:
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
    def _without_windows(self) -> "CacheGroups":
        # Chunks count as they are only beside a full table, or no pool would grow beyond one chunk.
        specs = tuple(spec if spec.chunk and FULL in self.specs else FULL for spec in self.specs)
        return dataclasses.replace(self, specs=specs)

    def _most_held(self, table: int, length: int) -> int:
        spec, size = self.specs[table], self.page_size
        whole = -(-length // size)
        if spec.chunk:
            return min(whole, -(-spec.chunk // size) + (spec.chunk % size > 0))
        if spec.sliding:  # its first position may be a page's last
            return min(whole, 1 + -(-(spec.sliding + self.step_tokens - 2) // size))
        return whole


def _keeps_everything(owners: dict[int, CacheSpec]) -> bool:
    """Whether the full tables' unused arrays would cost more than the other tables give up.

    It ignores the pages' sizes. They depend on the mesh, and both ends of a KV transfer must decide alike.
    """
    specs, _, arrays = _deal(owners, [1] * (max(owners) + 1))
    return specs.count(FULL) * arrays >= len(owners) and not any(spec.state for spec in specs)


def _deal(
    owners: dict[int, CacheSpec], places: Sequence[int]
) -> tuple[tuple[CacheSpec, ...], dict[int, int], int]:
    """The tables' specs with a full one first, the table of each cache's owner, and the arrays of a table."""
    kinds = {
        spec: [layer for layer, own in owners.items() if own == spec]
        for spec in sorted(owners.values(), key=lambda spec: spec != FULL)
    }
    needs = {
        spec: sum(-(-count // size) for size, count in collections.Counter(places[i] for i in layers).items())
        for spec, layers in kinds.items()
    }
    arrays = max(min(needs.values()), -(-sum(needs.values()) // MOST_TABLES))
    specs: list[CacheSpec] = []
    tables: dict[int, int] = {}
    for spec, layers in kinds.items():
        count = -(-needs[spec] // arrays)
        tables |= {layer: len(specs) + turn % count for turn, layer in enumerate(layers)}
        specs += [spec] * count
    return tuple(specs), tables, arrays
