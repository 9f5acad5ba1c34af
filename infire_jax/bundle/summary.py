"""What `compress`, `verify` and `export` report."""

import dataclasses
from pathlib import Path

from infire_jax.checkpoint.manifest import MANIFEST, Manifest
from infire_jax.checkpoint.safetensors import dump_header


@dataclasses.dataclass(frozen=True)
class BundleSummary:
    """A bundle's sizes. The config and the tokenizer are the same in both formats, and are not counted."""

    folder: Path
    tensors: int
    safetensors_bytes: int
    bundle_bytes: int  # the Orbax checkpoint and the manifest

    @property
    def ratio(self) -> float:
        return self.bundle_bytes / self.safetensors_bytes


def summarize(folder: Path, manifest: Manifest) -> BundleSummary:
    infos = {name: record.info for name, record in manifest.tensors.items()}
    headers = sum(len(dump_header(shard, infos)) for shard in manifest.shards)
    stored = sum(manifest.sizes.values()) - sum(manifest.files[path].size for path in manifest.model_files)
    return BundleSummary(
        folder,
        tensors=len(infos),
        safetensors_bytes=headers + sum(info.nbytes for info in infos.values()),
        bundle_bytes=stored + (folder / MANIFEST).stat().st_size,
    )
