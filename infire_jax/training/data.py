"""The rows of a run: read and checked before any weight is loaded, and split into trained and held out."""

import dataclasses
import hashlib
import itertools
import logging
import math
import os
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, TypeAlias

import numpy as np

from infire_jax.errors import ConfigError, InvalidRequest
from infire_jax.lines import parse_record, read_lines, refuse_one_document, unreadable
from infire_jax.progress import progress
from infire_jax.training.examples import ChatEncoder, Row
from infire_jax.training.options import TrainingOptions

logger = logging.getLogger("infire_jax")

Source: TypeAlias = str | os.PathLike[str] | Iterable[Any]

HELD_OUT_SHARE, MOST_HELD_OUT = 0.1, 200  # unless the user says
NAMED_PROBLEMS = 10


@dataclasses.dataclass(frozen=True)
class Data:
    trained: list[Row]
    held_out: list[Row]

    @classmethod
    def read(
        cls, source: Source, held_out: Source | float | None, encoder: ChatEncoder, options: TrainingOptions
    ) -> "Data":
        rows = read_rows(source, "data", encoder, options)
        if held_out is None or isinstance(held_out, int | float):
            return cls._split(rows, held_out, options.seed)
        data = cls(rows, read_rows(held_out, "held_out", encoder, options))
        if shared := len(set(data.held_out) & set(rows)):
            logger.warning("%d of the held-out rows are also trained on", shared)
        return data

    @classmethod
    def _split(cls, rows: list[Row], share: float | None, seed: int) -> "Data":
        """Split off the held-out rows. Each takes its copies with it."""
        distinct = list(dict.fromkeys(rows))
        if share is None:
            count = min(int(HELD_OUT_SHARE * len(distinct)), MOST_HELD_OUT)
        elif not 0 <= share < 1 or (count := math.ceil(round(share * len(distinct), 6))) >= len(distinct):
            raise ConfigError(
                f"held_out must be a file, or a share from 0 to below 1 that leaves some of the"
                f" {len(distinct)} distinct rows to train on, not {share}"
            )
        held = [distinct[at] for at in shuffled(len(distinct), seed)[:count]]
        apart = set(held)
        return cls([row for row in rows if row not in apart], held)

    def batch(self, step: int, size: int, seed: int) -> list[Row]:
        """A step's examples. They follow from its number, so a checkpoint needs no place in the data."""
        epoch, place = divmod(step, math.ceil(len(self.trained) / size))
        return [self.trained[at] for at in shuffled(len(self.trained), seed, epoch)[place * size :][:size]]

    def digest(self) -> str:
        digest = hashlib.blake2b(digest_size=8)
        for row in (*self.trained, (), *self.held_out):
            digest.update(repr([(each.ids, each.scored) for each in row]).encode())
        return digest.hexdigest()


def shuffled(count: int, *seeds: int) -> np.ndarray:
    """A permutation from raw bits: NumPy may change its own, and a resumed run must keep its order."""
    return np.argsort(np.random.PCG64([len(seeds), *seeds]).random_raw(count), kind="stable")


def read_rows(source: Source, name: str, encoder: ChatEncoder, options: TrainingOptions) -> list[Row]:
    """Read a source's rows. `name` is what errors call a source that is no file."""
    rows, problems = [], []
    records: Iterable[tuple[int, Any]]
    if isinstance(source, str | os.PathLike):
        name, unit, records = os.fspath(source), "line", _lines(os.fspath(source), options.encoding)
    elif isinstance(source, Iterable) and not isinstance(source, Mapping):
        unit, records = "row", enumerate(source)
    else:
        raise ConfigError(f"{name} must be a file's path or a list of chats, not {type(source).__name__}")
    with progress("tokenizing", None, "row") as bar:
        for number, record in records:
            try:
                rows.append(encoder.encode(_as_record(record)))
            except InvalidRequest as error:
                problems.append(f"{name}, {unit} {number}: {error}")
            bar.update()
    if problems:
        more = [f"and {len(problems) - NAMED_PROBLEMS} more"] * (len(problems) > NAMED_PROBLEMS)
        summary = f"{len(problems)} of {len(problems) + len(rows)} rows cannot be trained on"
        listed = "".join(f"\n  {each}" for each in (*problems[:NAMED_PROBLEMS], *more))
        if not (options.skip_bad_rows and rows):
            advice = "; --skip-bad-rows (skip_bad_rows=True) leaves them out" if rows else ""
            raise ConfigError(f"{summary}{advice}:{listed}")
        logger.warning("%s, and are left out:%s", summary, listed)
    if not rows:
        raise ConfigError(f"{name} has no rows")
    return rows


def _lines(path: str, encoding: str) -> Iterator[tuple[int, str]]:
    with read_lines(os.path.expanduser(path), encoding, table="JSONL") as rest:  # noqa: PTH111
        head = list(itertools.islice(rest, 10))
        refuse_one_document(path, head)
        yield from (each for each in enumerate(itertools.chain(head, rest), 1) if each[1].strip())


def _as_record(given: Any) -> Mapping[str, Any]:
    if not isinstance(given, str):
        return given if isinstance(given, Mapping) else {"messages": given}
    if problem := unreadable(given):
        raise InvalidRequest(problem)
    return parse_record(given.strip())
