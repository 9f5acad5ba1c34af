"""Tables in plain text."""

from collections.abc import Sequence


def format_table(rows: Sequence[Sequence[object]], numbers_from: int | None = None) -> str:
    """The rows as aligned text, with the columns from `numbers_from` on flush right."""
    cells = [[str(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    left = len(widths) if numbers_from is None else numbers_from
    lines = (
        [*map(str.ljust, row[:left], widths), *map(str.rjust, row[left:], widths[left:])] for row in cells
    )
    return "\n".join("  ".join(line).rstrip() for line in lines)
