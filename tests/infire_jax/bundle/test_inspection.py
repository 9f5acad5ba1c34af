import ml_dtypes
import numpy as np
import pytest

import unweight
from infire_jax import compress, inspect
from tests.bundles import every_dtype, write_safetensors

# 2 bits in the exponent and 1 in the sign
POWERS = np.random.default_rng(0).permutation(np.tile([1, -1, 2, -2, 4, -4, 8, -8], 8192)).reshape(256, 256)
MATRIX = POWERS.astype(ml_dtypes.bfloat16)
TENSORS = every_dtype() | {"matrix": MATRIX, "stack": np.stack([MATRIX, -MATRIX])}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_safetensors(tmp_path_factory.mktemp("model") / "model.safetensors", TENSORS)


def test_the_figures_are_those_of_really_encoding(model, tmp_path):
    inspection = inspect(model)
    reports = {report.name: report for report in inspection.tensors}
    assert reports["matrix"].bits(reports["matrix"].entropy_bytes) == 3
    assert reports["matrix"].resident_bytes == unweight.encode(MATRIX).nbytes < MATRIX.nbytes
    assert reports["stack"].resident_bytes == 2 * reports["matrix"].resident_bytes
    assert reports["float32"].resident_bytes == TENSORS["float32"].nbytes
    assert inspection.total.nbytes == sum(array.nbytes for array in TENSORS.values())
    compress(model, tmp_path)
    assert inspection.total.bundle_bytes == (tmp_path / "weights/part-00000/0").stat().st_size
    assert inspect(tmp_path) == inspection
