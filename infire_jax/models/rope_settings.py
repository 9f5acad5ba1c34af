"""The RoPE frequencies that a config.json asks for, in any of its spellings."""

import math

import numpy as np

from infire_jax.layers.rope import Rope
from infire_jax.models.settings import Settings

TYPES = ("default", "linear", "dynamic", "llama3", "yarn", "proportional")


def read_rope(
    settings: Settings, dim: int, partial: float | None = None, layer_type: str | None = None
) -> tuple[Rope, int]:
    """The rotation of heads of `dim` dimensions, and the positions that it covers.

    `partial` is the default `partial_rotary_factor` of a family that has one. `layer_type` chooses a table
    in a family that has one for each type of layer.
    """
    context = settings.count("max_position_embeddings")
    table = settings.table("rope_parameters").table(layer_type) if layer_type else rope_table(settings)
    for key, value in table.values.items():
        if isinstance(value, dict):
            raise table.unimplemented(key, "all layers must share one RoPE")
    kind = rope_type(table)
    turned = turned_dimensions(settings, table, dim, 1.0 if kind == "proportional" else partial)
    settings.only("rope_interleaved", False)
    outer = settings.table("rope_parameters").positive(
        "rope_theta", settings.positive("rope_theta", 10_000.0)
    )
    theta = table.positive("rope_theta", None if layer_type else outer)
    if kind == "proportional":  # the pairs are those of the whole head, and the slowest stand still
        pairs = np.arange(0, dim, 2)
        frequencies = np.where(pairs < turned, theta ** (-pairs / dim), 0) / table.positive("factor", 1.0)
        return Rope(tuple(frequencies.tolist())), context
    frequencies, gain = theta ** (-np.arange(0, turned, 2) / turned), 1.0

    # "dynamic" rescales only beyond the config's context, where no request may go.
    trained = settings.count(
        "original_max_position_embeddings", table.count("original_max_position_embeddings", context)
    )
    turns = frequencies * trained / (2 * math.pi)
    if kind == "linear":
        factor = table.positive("factor")
        frequencies, context = frequencies / factor, max(context, int(trained * factor))
    elif kind == "llama3":
        low, high = table.positive("low_freq_factor"), table.positive("high_freq_factor")
        kept = np.clip((turns - low) / (high - low), 0, 1) if high != low else turns >= high
        frequencies = blend(frequencies, table.positive("factor"), kept)
    elif kind == "yarn":
        factor = table.positive("factor", context / trained)
        frequencies = blend(frequencies, factor, yarn_kept(table, turned, theta, trained))
        gain, context = yarn_gain(table, factor), max(context, int(trained * factor))
    return Rope(tuple(frequencies.tolist()), gain), context


def turned_dimensions(settings: Settings, table: Settings, dim: int, default: float | None) -> int:
    key = "partial_rotary_factor"
    if default is None:
        for place in (settings, table):
            place.only(key, 1)
        return dim
    place = settings if table.get(key) is None else table
    turned = int(dim * place.positive(key, default))
    if not 0 < turned <= dim or turned % 2:
        raise place.invalid(key, f"a share that gives an even number of a head's {dim} dimensions")
    return turned


def rope_table(settings: Settings) -> Settings:
    return settings.table("rope_scaling" if settings.get("rope_scaling") else "rope_parameters")


def rope_type(table: Settings) -> str:
    return table.only("rope_type" if table.get("rope_type") else "type", *TYPES)


def blend(frequencies: np.ndarray, factor: float, kept: np.ndarray) -> np.ndarray:
    return frequencies * (kept + (1 - kept) / factor)


def yarn_kept(table: Settings, dim: int, theta: float, trained: int) -> np.ndarray:
    """The share of each frequency that YaRN keeps: 1 above `beta_fast` turns, and 0 below `beta_slow`."""
    low, high = (
        dim * math.log(trained / (2 * math.pi * turns)) / (2 * math.log(theta))
        for turns in (table.positive("beta_fast", 32.0), table.positive("beta_slow", 1.0))
    )
    if table.flag("truncate", True):
        low, high = math.floor(low), math.ceil(high)
    low, high = max(low, 0), min(high, dim - 1)
    return 1 - np.clip((np.arange(dim // 2) - low) / ((high - low) or 0.001), 0, 1)


def magnitude(factor: float, weight: float) -> float:
    return 1 + 0.1 * weight * math.log(max(factor, 1))


def score_gain(settings: Settings) -> float:
    """The factor on attention scores.

    DeepSeek's YaRN lengthens whole queries and keys, not only RoPE's part.
    """
    table = rope_table(settings)
    if rope_type(table) == "default" or not table.get("mscale_all_dim"):
        return 1.0
    return magnitude(table.positive("factor"), table.positive("mscale_all_dim")) ** 2


def yarn_gain(table: Settings, factor: float) -> float:
    default = magnitude(factor, 1)
    if table.get("mscale") and table.get("mscale_all_dim"):
        rotated, whole = (magnitude(factor, table.positive(key)) for key in ("mscale", "mscale_all_dim"))
        default = rotated / whole
    return table.positive("attention_factor", default)
