import pytest

from infire_jax import compress
from tests.checkpoints import write_checkpoint


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("model"), shards=2)


@pytest.fixture(scope="module")
def bundle(model, tmp_path_factory):
    """Small blocks, so that even this model spans several parts."""
    return compress(model, tmp_path_factory.mktemp("bundle"), block_bytes=1024).folder
