"""Which layers share a page table, where their pages lie, and how many a sequence needs. It needs no JAX.

Layers with one `CacheSpec` are dealt onto page tables, so that each table fills about equally many of the
pool's arrays. A page then has one size whichever table it is on, and one pool serves them all. Where layers'
own pages differ in size, an array's page is a multiple of each, and holds several of the smaller ones.
A recurrent state takes pages of the same pool, on no table. An indexer's keys have an array of their own.
"""

import bisect
import collections
import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from infire_jax.contracts.cache_spec import FULL, ROW_BYTES, CacheSpec
from infire_jax.scheduler.state_layout import StateLayout

MOST_TABLES = 8  # about: each costs the host its own inputs in every step
SPARE_TABLES = 2  # more, if the rarest kind of layer then fills a table


class Placement(NamedTuple):
    """Where a layer's pages lie in a stage: each page of `array` has `places` of them, and one is its own."""

    table: int  # for a recurrent state, one beyond the last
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
    index_bytes: int = 0  # of a page of its indexer's keys


@dataclasses.dataclass(frozen=True)
class CacheGroups:
    page_size: int
    specs: tuple[CacheSpec, ...] = (FULL,)  # of each table
    layers: tuple[PagedLayer, ...] = ()
    step_tokens: int = 1  # the most that a step computes of one sequence, which a window holds besides
    page_bytes: int = 0  # in one array, on one device
    state: StateLayout | None = None

    @classmethod
    def of(
        cls,
        page_size: int,
        specs: Sequence[CacheSpec],
        step_tokens: int,
        sizes: Sequence[int] = (),
        state_parts: Sequence[tuple[int, int]] = (),
        index_sizes: Sequence[int] = (),
    ) -> "CacheGroups":
        """The groups of layers with these specs, and with pages of `sizes` bytes, by default equal.

        `state_parts` has the heads of each part of a recurrent layer's state, and the rows of a head.
        """
        sizes, index_sizes = sizes or [ROW_BYTES] * len(specs), index_sizes or [0] * len(specs)
        paged = {layer: size for layer, size in enumerate(sizes) if not specs[layer].state}
        common = math.lcm(ROW_BYTES if state_parts else 4, *paged.values())
        head_bytes = max((rows * ROW_BYTES for _, rows in state_parts), default=common)
        page_bytes = -(-head_bytes // common) * common
        places = [page_bytes // paged.get(layer, page_bytes) for layer in range(len(specs))]
        owners = {layer: specs[layer] for layer in paged if specs[layer].source is None}
        if owners and _keeps_everything(owners):
            owners = dict.fromkeys(owners, FULL)
        kinds, tables, arrays = _deal(owners, places, SPARE_TABLES) if owners else ((FULL,), {}, 1)
        recurrent = -(-(len(specs) - len(paged)) // arrays)  # in each array
        state = StateLayout.of(state_parts, recurrent, page_bytes // ROW_BYTES) if recurrent else None
        layers = tuple(
            PagedLayer(len(kinds), recurrent, None)
            if spec.state
            else PagedLayer(tables[layer if spec.source is None else spec.source], count, spec.source, index)
            for layer, (spec, count, index) in enumerate(zip(specs, places, index_sizes, strict=True))
        )
        return cls(page_size, kinds, layers, step_tokens, page_bytes, state)

    def placements(self, layers: range) -> list[Placement]:
        """The placement of each layer of a stage. Layers on different tables share an array."""
        found: list[Placement] = []
        arrays, last = [0] * (len(self.specs) + 1), dict[tuple[int, int], Placement]()
        for table, places, source, _ in self.layers[layers.start : layers.stop]:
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
        indexers = sum(layer.index_bytes for layer in self.layers[layers.start : layers.stop])
        return self.page_bytes * self.arrays(layers) + indexers

    @property
    def state_pages(self) -> int:
        return self.state.pages if self.state else 0

    def span(self, table: int, position: int, length: int) -> range:
        """The entries of a table that a sequence needs for a step that begins at `position`."""
        spec = self.specs[table]
        first = spec.first_seen(position)
        if spec.chunk:
            length = min(length, first + spec.chunk)
        elif spec.window:
            length = min(length, position + self.step_tokens)
        return range(first // self.page_size, -(-length // self.page_size))

    def next_change(self, table: int, span: range) -> int:
        """The first position at which a token may need other entries of a table than this span."""
        spec, end = self.specs[table], span.stop * self.page_size
        if spec.chunk:
            return min(end, spec.first_seen(end - self.page_size) + spec.chunk)
        return min(end, (span.start + 1) * self.page_size + spec.window - 1) if spec.window else end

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
        return self.state_pages + sum(self._most_held(table, length) for table in range(len(self.specs)))

    def longest(self, pages: int, limit: int) -> int:
        """The longest sequence, up to `limit`, that the pages suffice for."""
        return bisect.bisect_right(range(1, limit + 1), pages, key=self.pages_for)

    def pages_to_hold(self, tokens: int) -> int:
        """The size of a pool for so many tokens. A window saves nothing where they are short sequences."""
        return self._without_windows.pages_for(tokens)

    def pages_to_fill(self, sequences: int, length: int) -> int:
        """The most pages that so many sequences have a use for, with a snapshot each."""
        return sequences * (self.pages_to_hold(length) + self.state_pages)

    def most_sequences(self, pages: int) -> int:
        """How many sequences the pages hold at once, however short."""
        return pages // self.pages_for(1)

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
        if spec.window:  # its first position may be a page's last
            return min(whole, 1 + -(-(spec.window + self.step_tokens - 2) // size))
        return whole


def _keeps_everything(owners: dict[int, CacheSpec]) -> bool:
    """Whether the full tables' unused arrays would cost more than the other tables give up.

    It ignores the pages' sizes. They depend on the mesh, and both ends of a KV transfer must decide alike.
    """
    specs, _, arrays = _deal(owners, [1] * (max(owners) + 1))
    return specs.count(FULL) * arrays >= len(owners)


def _deal(
    owners: dict[int, CacheSpec], places: Sequence[int], spare_tables: int = 0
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
    arrays = min(needs.values())
    if not spare_tables or sum(-(-need // arrays) for need in needs.values()) > MOST_TABLES + spare_tables:
        arrays = max(arrays, -(-sum(needs.values()) // MOST_TABLES))
    specs: list[CacheSpec] = []
    tables: dict[int, int] = {}
    for spec, layers in kinds.items():
        count = -(-needs[spec] // arrays)
        tables |= {layer: len(specs) + turn % count for turn, layer in enumerate(layers)}
        specs += [spec] * count
    return tuple(specs), tables, arrays
