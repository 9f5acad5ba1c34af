import contextlib
import json
import os

import numpy as np
import pytest

from infire_jax import CheckpointError
from infire_jax.checkpoint import open_tensors, read_json
from tests.bundles import stored_bytes, write_safetensors
from tests.checkpoints import edit_json, write_checkpoint

INDEX = "model.safetensors.index.json"
SECOND = "model-00002-of-00003.safetensors"
PAIR = {"a": np.arange(4, dtype=np.float32), "b": np.arange(6, dtype=np.float32)}


@pytest.fixture
def sharded(tmp_path):
    return write_checkpoint(tmp_path, shards=3)


def read_all(folder):
    with contextlib.closing(open_tensors(folder)) as source:
        return {name: source.read(name).tobytes() for name in source.infos}


def test_shards_read_as_one_model_and_other_files_are_left_alone(sharded):
    expected = stored_bytes(sharded)
    (sharded / "consolidated.safetensors").write_bytes(b"never opened")
    assert read_all(sharded) == expected


def test_a_large_tensor_is_read_in_pieces_and_a_fault_in_the_last_is_reported(tmp_path):
    large = np.arange(2500 * 1001, dtype=np.float32).reshape(2500, 1001)
    write_safetensors(path := tmp_path / "model.safetensors", {"large": large})
    with contextlib.closing(open_tensors(tmp_path)) as source:
        assert np.array_equal(source.read("large", slice(7, None)), large[7:])
        os.truncate(path, path.stat().st_size - 1)
        with pytest.raises(CheckpointError, match="ends within tensor large"):
            source.read("large")


def test_a_lone_file_of_another_name_is_the_model(tmp_path):
    write_safetensors(tmp_path / "adapter_model.safetensors", PAIR)
    assert read_all(tmp_path) == {name: array.tobytes() for name, array in PAIR.items()}


def test_a_missing_shard_is_named_with_one_of_its_tensors(sharded):
    (sharded / SECOND).unlink()
    with pytest.raises(CheckpointError, match=f"{SECOND} is missing.*tensor model.layers.0.input_layernorm"):
        open_tensors(sharded)


def test_a_tensor_that_only_the_index_has_is_named(sharded):
    edit_json(sharded / INDEX, weight_map=read_json(sharded / INDEX)["weight_map"] | {"extra": SECOND})
    with pytest.raises(CheckpointError, match=f"{SECOND} lacks tensor extra"):
        open_tensors(sharded)


@pytest.mark.parametrize(
    "shard", ["../model.safetensors", "/model.safetensors", "model.bin", "a\0.safetensors", 3]
)
def test_an_index_names_only_safetensors_beside_it(sharded, shard):
    edit_json(sharded / INDEX, weight_map={"a": shard})
    with pytest.raises(CheckpointError, match=f"{INDEX} puts tensor a in"):
        open_tensors(sharded)


def test_the_index_decides_between_two_copies_of_a_tensor(tmp_path):
    write_safetensors(tmp_path / "x.safetensors", PAIR)
    write_safetensors(tmp_path / "y.safetensors", {"a": -PAIR["a"], "c": PAIR["a"]})
    weight_map = {"a": "y.safetensors", "b": "x.safetensors", "c": "y.safetensors"}
    (tmp_path / INDEX).write_text(json.dumps({"weight_map": weight_map}))
    assert read_all(tmp_path)["a"] == (-PAIR["a"]).tobytes()
    del weight_map["a"]
    (tmp_path / INDEX).write_text(json.dumps({"weight_map": weight_map}))
    with pytest.raises(CheckpointError, match="tensor a is in both"):
        open_tensors(tmp_path)


def test_a_file_cut_at_any_length_is_refused_at_open(tmp_path):
    path = write_safetensors(tmp_path / "model.safetensors", PAIR) / "model.safetensors"
    for missing in range(1, path.stat().st_size + 1):
        os.truncate(path, path.stat().st_size - 1)
        tensor = "tensor b" if missing <= 24 else "tensor a" if missing <= 40 else "header"
        with pytest.raises(CheckpointError, match=f"model.safetensors is truncated.*{tensor}"):
            open_tensors(tmp_path)


def test_a_file_cut_after_open_fails_only_the_rows_that_are_gone(tmp_path):
    path = write_safetensors(tmp_path / "model.safetensors", PAIR) / "model.safetensors"
    with contextlib.closing(open_tensors(tmp_path)) as source:
        os.truncate(path, path.stat().st_size - 4)
        assert source.read("b", slice(0, 5)).tolist() == [0, 1, 2, 3, 4]
        with pytest.raises(CheckpointError, match=r"model\.safetensors is truncated.*tensor b"):
            source.read("b")


@pytest.mark.parametrize(
    "change, message",
    [
        ({"shape": [3]}, "need 12 bytes, but it has 16"),
        ({"shape": [-2, -2]}, "not a list of sizes"),
        ({"shape": [4.0]}, "not a list of sizes"),
        ({"shape": [1 << 70, 0]}, "impossibly large"),
        ({"dtype": "F31"}, "'F31' is unknown"),
        ({"dtype": ["F32"]}, "is unknown"),
        ({"dtype": "F4", "shape": [31]}, "whole bytes"),
        ({"data_offsets": [0]}, "data_offsets"),
        ({"data_offsets": [8, 24]}, "gap or an overlap"),
        ({"data_offsets": [24, 40]}, "gap or an overlap"),
    ],
)
def test_a_lying_header_names_the_file_and_the_tensor(tmp_path, change, message):
    first = {"dtype": "F32", "shape": [4], "data_offsets": [0, 16]}
    header = json.dumps({"a": first, "b": first | {"data_offsets": [16, 32]} | change}).encode()
    (tmp_path / "model.safetensors").write_bytes(len(header).to_bytes(8, "little") + header + bytes(32))
    with pytest.raises(CheckpointError, match=message) as caught:
        open_tensors(tmp_path)
    assert "model.safetensors" in str(caught.value) and "tensor b" in str(caught.value)


@pytest.mark.parametrize(
    "name, text, message",
    [
        ("config.json", b"{}", "has no weights"),
        ("pytorch_model.bin", b"", r"only as a pickle \(pytorch_model.bin\)"),
        (SECOND, b"", "neither model.safetensors nor"),
        (INDEX, b"{}", "has no weight_map"),
        ("model.safetensors", b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        ("model.safetensors", b"\2" + bytes(7) + b"{]", "header of .* is not valid JSON"),
        ("model.safetensors", b"\2" + bytes(7) + b"{}more", "4 bytes that belong to no tensor"),
    ],
)
def test_a_folder_without_usable_weights_says_why(tmp_path, name, text, message):
    (tmp_path / name).write_bytes(text)
    with pytest.raises(CheckpointError, match=message):
        open_tensors(tmp_path)
