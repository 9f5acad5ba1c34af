"""An adapter that has not been trained."""

import math
import numbers
from collections.abc import Mapping, Sequence

import numpy as np

from infire_jax.errors import ConfigError
from infire_jax.lora.adapter import Factors
from infire_jax.models.projections import ADAPTABLE


def fresh_factors(
    shapes: Mapping[str, tuple[int, int]],
    rank: int,
    alpha: float | None,
    targets: str | Sequence[str] | None,
    seed: int,
) -> dict[str, Factors]:
    """New factors for the projections that `targets` names. As in PEFT, `a` is uniform and `b` is zero."""
    most = max(map(min, shapes.values()))
    if isinstance(rank, bool) or not isinstance(rank, numbers.Integral) or not 1 <= rank <= most:
        raise ConfigError(f"rank must be a whole number from 1 to {most}, not {rank!r}")
    alpha = 2 * rank if alpha is None else alpha
    if not isinstance(alpha, numbers.Real) or not 0 < float(alpha) < math.inf:
        raise ConfigError(f"alpha must be a positive number, not {alpha!r}")
    random, factors = np.random.default_rng(seed), {}
    for name in _targeted(list(shapes), [targets] if isinstance(targets, str) else targets):
        rows, columns = shapes[name]
        a = random.uniform(-1, 1, (rank, columns)) / math.sqrt(columns)
        factors[name] = Factors(a.astype(np.float32), np.zeros((rows, rank), np.float32), float(alpha / rank))
    return factors


def _targeted(names: list[str], targets: Sequence[str] | None) -> list[str]:
    if targets is None or list(targets) == ["all-linear"]:  # PEFT's word
        return sorted(names)
    found = {target: [name for name in names if f".{name}".endswith(f".{target}")] for target in targets}
    if not found or not all(found.values()):
        unknown = next((target for target in found if not found[target]), "")
        choices = ", ".join(sorted({name.rpartition(".")[2] for name in names}))
        raise ConfigError(f"the target {unknown!r} matches nothing; choose from {choices}. {ADAPTABLE}")
    return sorted({name for each in found.values() for name in each})
