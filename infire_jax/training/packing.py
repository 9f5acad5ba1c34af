"""Lays examples into arrays of a few shapes and a bounded size, however many a step has."""

import dataclasses
from collections.abc import Iterable, Iterator

import numpy as np

from infire_jax.training.examples import Example, Row

PACK_TOKENS = 1024  # unless one example is longer
LEAST_WIDTH = 128


@dataclasses.dataclass(frozen=True)
class Pack:
    """What goes through the model at once. Several examples may share a line of it."""

    ids: np.ndarray  # [lines, width]
    mask: np.ndarray  # [lines, width], as `Model` takes it
    scored: np.ndarray  # places in the flattened ids


def packs_of(rows: Iterable[Row]) -> Iterator[Pack]:
    """Pack examples. Widths and numbers of lines are powers of two, since each new shape is compiled."""
    waiting = sorted((example for row in rows for example in row), key=lambda each: -len(each.ids))
    while waiting:
        width = max(1 << (len(waiting[0].ids) - 1).bit_length(), LEAST_WIDTH)
        lines: list[list[Example]] = []
        while waiting and len(lines) < max(PACK_TOKENS // width, 1):
            line, waiting = _fill(waiting, width)
            lines.append(line)
        while lines:  # three lines go as two and one, which pads nothing
            count = 1 << len(lines).bit_length() - 1
            yield _pack(lines[:count], width)
            del lines[:count]


def _fill(examples: list[Example], room: int) -> tuple[list[Example], list[Example]]:
    """The first examples that fit, and the others."""
    taken, left = [], []
    for example in examples:
        if len(example.ids) <= room:
            taken.append(example)
            room -= len(example.ids)
        else:
            left.append(example)
    return taken, left


def _pack(lines: list[list[Example]], width: int) -> Pack:
    (ids, mask), scored = np.zeros((2, len(lines), width), np.int32), []
    for at, line in enumerate(lines):
        start = 0
        for number, example in enumerate(line, 1):
            span = slice(start, start + len(example.ids))
            ids[at, span], mask[at, span] = example.ids, number
            scored += [at * width + start + place for place in example.scored]
            start = span.stop
    return Pack(ids, mask, np.array(scored, np.int32))
