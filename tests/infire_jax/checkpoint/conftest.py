"""Bundles of a test module's own `model`."""

import shutil

import pytest

from infire_jax import compress


@pytest.fixture(scope="module")
def pristine(model, tmp_path_factory):
    return compress(model, tmp_path_factory.mktemp("pristine"), block_bytes=2048).folder


@pytest.fixture
def bundle(pristine, tmp_path):
    return shutil.copytree(pristine, tmp_path / "bundle")
