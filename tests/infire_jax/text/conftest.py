import pytest

from tests.checkpoints import write_checkpoint


@pytest.fixture
def folder(tmp_path):
    """A tiny model that the test may edit."""
    return write_checkpoint(tmp_path, num_hidden_layers=0)
