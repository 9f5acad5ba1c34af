"""Files that lie in a model's folder but are no part of it. None is dropped or deleted in silence."""

import logging
from pathlib import Path

from infire_jax.checkpoint.files import SMALL_FILES, TEMPLATES, code_files, matches
from infire_jax.checkpoint.manifest import MANIFEST, WEIGHTS, holds_bundle
from infire_jax.checkpoint.source import Checkpoint

logger = logging.getLogger("infire_jax")

NAMED = 5  # in a warning


def warn_of_extra_files(source: Checkpoint, fate: str) -> None:
    known = {path.partition("/")[0] for path in source.model_files}
    known |= {MANIFEST, WEIGHTS} if holds_bundle(source.folder) else {shard.name for shard in source.shards}
    names = (path.name for path in source.folder.iterdir())
    extra = sorted(name for name in names if name not in known and name[0] != "." and name != "README.md")
    if extra:
        more = f" and {len(extra) - NAMED} more" * (len(extra) > NAMED)
        listed = ", ".join(extra[:NAMED]) + more
        logger.warning("In %s, these are no part of the model and were %s: %s", source.folder, fate, listed)


def not_of_a_model(folder: Path) -> list[str]:
    """The files that neither `compress` nor `export` writes, by name, as the folder may be damaged."""
    ours = [*SMALL_FILES, TEMPLATES, ".DS_Store", WEIGHTS if holds_bundle(folder) else "*.safetensors"]
    names = [path.name for path in folder.iterdir()]
    code = code_files(folder, names)
    return sorted(name for name in names if not matches(name, ours) and name not in code)
