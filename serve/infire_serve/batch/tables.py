"""The rows of a CSV file, as spreadsheets save it."""

import csv
import dataclasses
import re
from collections.abc import Iterator, Sequence
from typing import Any

from infire_jax.errors import ConfigError
from infire_jax.lines import MAX_LINE_CHARACTERS, TOO_LONG, unreadable
from infire_serve.batch.rows import Row, RowMaker

_DELIMITERS = ",;\t|"
_NO_DELIMITER = "\x1f"  # in a table of one column, a comma belongs to the prompt
_MAX_HEADER_CHARACTERS = 100_000
_COUNTS = ("max_tokens", "min_tokens", "top_k", "seed", "n")
_FRACTIONS = ("temperature", "top_p", "min_p", "repetition_penalty", "presence_penalty", "frequency_penalty")


@dataclasses.dataclass(frozen=True)
class Header:
    line: int
    names: list[str]
    delimiter: str
    spaced: bool  # whether a space follows each delimiter
    length: int


def find_header(head: Sequence[str], prompt_name: str) -> Header | None:
    """The first line that has the prompt's column. What stands above it is a title."""
    for line, text in enumerate(head, 1):
        readings, start = [], text[:_MAX_HEADER_CHARACTERS]
        for delimiter in _DELIMITERS:
            cells = next(csv.reader([start], delimiter=delimiter, skipinitialspace=True), [])
            if column_name(prompt_name) in (names := [column_name(cell) for cell in cells]):
                chosen = delimiter if len(names) > 1 else _NO_DELIMITER
                readings.append(Header(line, names, chosen, f"{delimiter} " in text, len(text.rstrip("\n"))))
        if readings:
            return max(readings, key=lambda header: len(header.names))
    return None


def column_name(cell: str) -> str:
    return re.sub(r"[\s_-]+", "_", cell.strip().casefold())


def table_rows(path: str, lines: Iterator[str], header: Header, maker: RowMaker) -> Iterator[Row]:
    """The rows of `lines`, which are those below the header."""
    if header.length > _MAX_HEADER_CHARACTERS:
        raise ConfigError(
            f"{path}, line {header.line}: the header has more than {_MAX_HEADER_CHARACTERS:,} characters"
        )
    used = {name: name for name in ("custom_id", *_COUNTS, *_FRACTIONS)}
    used[column_name(maker.prompt_name)] = maker.prompt_name
    for name in filter(None, header.names):
        if name not in used:
            maker.warn_unused(name)
        elif header.names.count(name) > 1:
            raise ConfigError(f"{path}, line {header.line}: the header has the column {name} twice")
    width = max((index for index, name in enumerate(header.names, 1) if name), default=1)
    for line, cells in _records(path, lines, header):
        if isinstance(cells, str):
            yield Row(line, problem=cells)
        elif any(cells[width:]):
            remedy = f"put a cell that contains {header.delimiter!r} in double quotes"
            yield Row(line, problem=f"it has {len(cells)} cells, but the header has {width}; {remedy}")
        elif problem := unreadable("".join(cells)):
            yield Row(line, problem=problem)
        elif any(map(str.strip, cells)) and (width == 1 or list(map(column_name, cells)) != header.names):
            named = zip(header.names, cells, strict=False)  # some programs leave out empty cells at the end
            record = {used[name]: _value(name, cell) for name, cell in named if name in used and cell.strip()}
            yield maker.from_record(line, {maker.prompt_name: ""} | record)


def _records(path: str, lines: Iterator[str], header: Header) -> Iterator[tuple[int, list[str] | str]]:
    """Each record's first line, and its cells or what is wrong with them."""
    line = size = 0  # of the record that is being read

    def bounded() -> Iterator[str]:
        nonlocal size
        for text in lines:
            size += len(text)
            if text == TOO_LONG or size - text.endswith("\n") > MAX_LINE_CHARACTERS:
                # The rest may open a quote, so nobody can tell where the next row begins.
                raise ConfigError(
                    f"{path}, line {line}: the row has more than {MAX_LINE_CHARACTERS:,} characters, "
                    "or its double quotes do not pair up"
                )
            yield text

    csv.field_size_limit(MAX_LINE_CHARACTERS)
    reader = csv.reader(bounded(), delimiter=header.delimiter, skipinitialspace=header.spaced, strict=True)
    while True:
        line, size = header.line + reader.line_num + 1, 0
        try:
            yield line, next(reader)
        except StopIteration:
            return
        except csv.Error as error:
            problem = (
                f"its double quotes do not pair up ({error}); within a quoted cell, write each one twice"
            )
            if header.line + reader.line_num > line:  # nobody can tell where the next row begins
                raise ConfigError(f"{path}, line {line}: {problem}") from None
            yield line, problem


def _value(name: str, cell: str) -> Any:
    """A cell's value. One that is no number stays text, for the front end to refuse."""
    text = cell.strip()
    if name in _COUNTS and (whole := re.fullmatch(r"([-+]?[0-9]{1,20})(?:[.,]00?)?", text)):
        return int(whole[1])
    if name in _FRACTIONS and re.fullmatch(r"[-+]?(?:[0-9]*[.,])?[0-9]+(?:[eE][-+]?[0-9]+)?", text):
        return float(text.replace(",", "."))
    return text if name == "custom_id" else cell
