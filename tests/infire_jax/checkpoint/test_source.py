"""One suite for both formats."""

import concurrent.futures
import contextlib
import subprocess
import sys

import jax
import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from infire_jax import CheckpointError, compress
from infire_jax.checkpoint import aligned_empty, open_tensors
from tests.bundles import FP4, every_dtype, write_safetensors

TENSORS = every_dtype()
ARRAYS = {name: array for name, array in TENSORS.items() if name != FP4}


@pytest.fixture(scope="module", params=["safetensors", "bundle"])
def source(request, tmp_path_factory):
    root = tmp_path_factory.mktemp("source")
    folder = write_safetensors(root / "model/model.safetensors", TENSORS)
    if request.param == "bundle":
        folder = compress(folder, root / "bundle", block_bytes=128).folder
    with contextlib.closing(open_tensors(folder)) as source:
        yield source


def assert_same(actual, expected):
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    assert actual.tobytes() == expected.tobytes()


def test_every_dtype_reads_back(source):
    assert set(source.infos) == set(TENSORS)
    for name, array in ARRAYS.items():
        info = source.infos[name]
        assert (info.shape, info.dtype, info.nbytes) == (array.shape, array.dtype, array.nbytes)
        assert_same(source.read(name), array)


def test_a_dtype_under_eight_bits_reads_as_its_bytes(source):
    assert source.infos[FP4].declared == ("F4", (6, 20))
    assert_same(source.read(FP4), TENSORS[FP4].reshape(-1))


bounds = st.none() | st.integers(-25, 25)


@given(name=st.sampled_from([name for name in ARRAYS if name != "scalar"]), start=bounds, stop=bounds)
def test_rows_mean_what_they_mean_in_numpy(source, name, start, stop):
    assert_same(source.read(name, slice(start, stop)), ARRAYS[name][start:stop])


def test_reading_into_a_given_array_touches_nothing_around_it(source):
    padded = np.ones((5, 72, 80), ml_dtypes.bfloat16)
    target = padded[1:3]
    assert source.read("experts", slice(2, 4), out=target) is target
    assert_same(target, TENSORS["experts"][2:4])
    assert (padded[[0, 3, 4]] == 1).all()


@pytest.mark.parametrize(
    "out", [np.empty((21, 23), np.int32), np.empty((20, 23), np.float32), np.empty((23, 21), np.float32).T]
)
def test_an_unsuitable_array_is_refused(source, out):
    with pytest.raises(ValueError, match="C-contiguous float32 array of shape"):
        source.read("float32", out=out)


def test_rows_that_cannot_be_read_are_refused(source):
    with pytest.raises(ValueError, match="step is 2"):
        source.read("float32", slice(0, 8, 2))
    with pytest.raises(ValueError, match="scalar"):
        source.read("scalar", slice(0, 1))
    with pytest.raises(CheckpointError, match=r"has no tensor lm_head\.weight"):
        source.read("lm_head.weight")


def test_many_threads_read_at_once(source):
    names = list(ARRAYS) * 4
    with concurrent.futures.ThreadPoolExecutor(8) as pool:
        for name, array in zip(names, pool.map(source.read, names), strict=True):
            assert_same(array, ARRAYS[name])


def test_the_cpu_device_takes_an_aligned_array_without_a_copy():
    for rows in range(1, 9):
        array = aligned_empty((rows, 33), ml_dtypes.bfloat16)
        assert jax.device_put(array).unsafe_buffer_pointer() == array.ctypes.data


@pytest.mark.parametrize(
    "source, unwanted", [("safetensors", "jax"), ("bundle", "orbax")], indirect=["source"]
)
def test_reading_does_not_import_what_it_does_not_need(source, unwanted):
    program = (
        "import sys; from infire_jax.checkpoint import locate, open_tensors;"
        "open_tensors(locate(sys.argv[1])).read('experts'); print(*sys.modules)"
    )
    modules = subprocess.check_output([sys.executable, "-c", program, source.folder], text=True).split()
    assert "numpy" in modules and unwanted not in modules
