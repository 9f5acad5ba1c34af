import os

import pytest

from infire_jax import CheckpointError
from infire_jax.checkpoint import read_json


def test_json_is_utf8_whatever_the_locale(tmp_path):
    (tmp_path / "config.json").write_bytes('{"token": "Ġé"}'.encode())
    assert read_json(tmp_path / "config.json") == {"token": "Ġé"}


@pytest.mark.parametrize("text", [b"", b'{"a": ', b"[1]", b'{"a": "\xff"}', b"[" * 100_000], ids=range(5))
def test_bad_json_names_the_file(tmp_path, text):
    (tmp_path / "config.json").write_bytes(text)
    with pytest.raises(CheckpointError, match=r"config\.json (is not valid JSON|must hold a JSON object)"):
        read_json(tmp_path / "config.json")


def test_what_is_not_a_file_is_refused_without_waiting_on_it(tmp_path):
    with pytest.raises(CheckpointError, match=r"config\.json is missing"):
        read_json(tmp_path / "config.json")
    os.mkfifo(tmp_path / "config.json")
    with pytest.raises(CheckpointError, match=r"config\.json is not a file"):
        read_json(tmp_path / "config.json")
