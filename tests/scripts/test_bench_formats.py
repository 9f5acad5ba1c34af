import contextlib

import numpy as np
import pytest

from bench_formats import write_fp8
from infire_jax.checkpoint import open_tensors
from infire_jax.loading import ModelSource
from tests.checkpoints import write_checkpoint

UP = "model.layers.1.mlp.up_proj.weight"


def test_the_rounded_checkpoint_opens_is_near_its_source_and_is_reused(tmp_path):
    source, cache = write_checkpoint(tmp_path / "bf16", shards=2, intermediate_size=200), tmp_path / "fp8"
    write_fp8(str(source), cache)
    with ModelSource(cache).open() as model, contextlib.closing(open_tensors(source)) as original:
        codes, scales = model.tensors.read(UP), model.tensors.read(f"{UP}_scale_inv")
        weights = codes.astype(np.float32) * scales.repeat(128, axis=0)[:200]
        np.testing.assert_allclose(weights, original.read(UP).astype(np.float32), rtol=2**-4, atol=1e-5)
    written = (cache / "model.safetensors").stat().st_mtime_ns
    write_fp8(str(source), cache)
    assert (cache / "model.safetensors").stat().st_mtime_ns == written
    with pytest.raises(SystemExit, match="neither empty nor"):
        write_fp8(str(source), source)
