"""How a sequence's recurrent state is cut into heads, which lie in ordinary pages. It needs no JAX."""

import dataclasses
from collections.abc import Sequence


@dataclasses.dataclass(frozen=True)
class StateLayout:
    """A state takes the same pages in every array, and each array holds the heads of `places` layers there.

    `firsts[place][part]` has the first row of each head, counted through the state's pages end to end.
    """

    page_rows: int
    pages: int
    firsts: tuple[tuple[tuple[int, ...], ...], ...]

    @property
    def places(self) -> int:
        return len(self.firsts)

    @classmethod
    def of(cls, parts: Sequence[tuple[int, int]], places: int, page_rows: int) -> "StateLayout":
        """Lay out parts, each of so many heads of so many rows. No head crosses a page's end.

        The largest heads go first, so that the small ones of all layers share the last pages.
        """
        firsts, row = [[list[int]() for _ in parts] for _ in range(places)], 0
        for part, (heads, rows) in sorted(enumerate(parts), key=lambda each: -each[1][1]):
            for place in range(places):
                for _ in range(heads):
                    if row % page_rows + rows > page_rows:
                        row += -row % page_rows
                    firsts[place][part].append(row)
                    row += rows
        return cls(page_rows, -(-row // page_rows), tuple(tuple(map(tuple, each)) for each in firsts))
