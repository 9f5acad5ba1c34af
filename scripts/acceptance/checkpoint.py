"""A checkpoint of random weights, written as fast as the disk takes it."""

import json
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from infire_jax.models import Decoder, read_config
from infire_sharding import Partition
from unweight.formats.base import SPREAD

POOL_WEIGHTS = 4_194_301  # a prime, so that no two rows start at the same place of the pool


def write_checkpoint(folder: Path, config: Mapping[str, Any]) -> None:
    """Write a model whose matrices go round one pool of normally distributed weights. Norms are ones."""
    parameters = jax.tree.leaves(Decoder(read_config(config), Partition()))
    shapes = {name: shape for stored in parameters for name, shape in stored.shapes.items()}
    entries, end = {}, 0
    for name, shape in shapes.items():
        start, end = end, end + 2 * math.prod(shape)
        entries[name] = {"dtype": "BF16", "shape": shape, "data_offsets": [start, end]}
    header = json.dumps(entries).encode()
    header += b" " * (-len(header) % 8)

    pool = (SPREAD * np.random.default_rng(0).standard_normal(POOL_WEIGHTS, np.float32)).astype(jnp.bfloat16)
    (folder / "config.json").write_text(json.dumps(config))
    with (folder / "model.safetensors").open("wb") as file:
        file.write(len(header).to_bytes(8, "little") + header)
        place = 0
        for shape in shapes.values():
            if len(shape) == 1:
                file.write(np.ones(shape, jnp.bfloat16).tobytes())
                continue
            left = math.prod(shape)
            while left:
                run = pool[place : place + left]
                file.write(run.view(np.uint8).data)
                place, left = (place + len(run)) % POOL_WEIGHTS, left - len(run)
