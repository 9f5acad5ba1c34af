"""Tells which kind of file an input is, and gives its rows one by one."""

import itertools
import logging
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from infire_jax.errors import ConfigError
from infire_jax.lines import read_lines, refuse_one_document, unreadable
from infire_serve.batch.rows import Row, RowMaker
from infire_serve.batch.tables import find_header, table_rows

logger = logging.getLogger("infire_jax")

_BY_SUFFIX = {".jsonl": "jsonl", ".ndjson": "jsonl", ".json": "jsonl", ".csv": "csv", ".tsv": "csv"}
_HEAD_LINES = 50  # within which a table's header must stand
_HEAD_CHARACTERS = 2**20  # after which no more lines are kept to tell the format


def read_rows(path: str, kind: str | None, encoding: str, maker: RowMaker) -> Iterator[Row]:
    with read_lines(path, encoding) as rest:
        head = _head(rest)
        lines = itertools.chain(head, rest)
        kind = kind or _BY_SUFFIX.get(Path(path).suffix.lower()) or _by_content(head, maker.prompt_name)
        logger.info("reading %s as %s", path, kind)
        if kind == "csv" and head:
            if not (header := find_header(head, maker.prompt_name)):
                raise ConfigError(
                    f"{path} has no header with a column {maker.prompt_name}; name the column with "
                    "--prompt-column, or read a prompt from each line with --format text"
                )
            yield from table_rows(path, itertools.islice(lines, header.line, None), header, maker)
            return
        if kind == "jsonl":
            refuse_one_document(path, head)
        for number, line in enumerate(lines, 1):
            if problem := unreadable(line):
                yield Row(number, problem=problem)
            elif not line.strip():
                continue
            elif kind == "jsonl":
                yield maker.from_json(number, line.strip())
            else:
                yield maker.from_record(number, {maker.prompt_name: line.removesuffix("\n")})


def _head(lines: Iterator[str]) -> list[str]:
    head, size = [], 0
    for line in itertools.islice(lines, _HEAD_LINES):
        head.append(line)
        if (size := size + len(line)) > _HEAD_CHARACTERS:
            break
    return head


def _by_content(head: Sequence[str], prompt_name: str) -> str:
    """Tell a file's kind by its content: a pipe has no suffix, and Excel calls its UTF-16 tables .txt."""
    filled = {number: line.strip() for number, line in enumerate(head, 1) if line.strip()}
    keyed = re.compile(rf'(?:\[?\s*\{{.*)?"(?:{re.escape(prompt_name)}|messages|body)"\s*:')
    if any(map(keyed.match, filled.values())) or all(line.startswith('{"') for line in filled.values()):
        return "jsonl"
    header = find_header(head, prompt_name)
    return "csv" if header and (header.line == min(filled) or header.delimiter == "\t") else "text"
