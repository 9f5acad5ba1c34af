from pathlib import Path

import jax
import pytest

from infire_sharding import MeshSpec, ShardingError, ShardingSpec, parse_sharding, read_sharding, stage_meshes

EXAMPLES = Path(__file__).parents[2] / "examples" / "sharding"


def places(spec, role="both"):
    return {
        name: [[device.id for device in mesh.devices.flat] for mesh in stage_meshes(each, jax.devices())]
        for name, each in spec.meshes(role).items()
    }


def test_the_examples_lay_out_what_they_say():
    assert {path.stem: places(read_sharding(path)) for path in EXAMPLES.glob("*.toml")} == {
        "tensor": {"both": [[0, 1]]},
        "pipeline": {"both": [[0, 1], [2, 3]]},
        "disaggregated": {"prefill": [[0], [1]], "decode": [[2, 3]]},
        "llama4-scout-2xh200": {"both": [[0, 1]]},
        "kimi-k2.5-8xh100": {"both": [[0, 1], [2, 3], [4, 5], [6, 7]]},
    }


def test_a_mesh_without_devices_takes_the_first_that_are_free():
    spec = parse_sharding("[prefill]\ntensor = 2\n[decode]\ndevices = [1]")
    assert places(spec) == {"prefill": [[0, 2]], "decode": [[1]]}
    assert places(spec, "prefill") == {"prefill": [[0, 1]]}


def test_equal_meshes_are_one():
    assert places(parse_sharding("[prefill]\ndevices = [3]\n[decode]\ndevices = [3]")) == {"both": [[3]]}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_from_any_editor_reads_the_same(tmp_path, encoding):
    (tmp_path / "a.toml").write_bytes("\r\n[mesh]\r\ntensor = 2  # é\r\n".encode(encoding))
    assert read_sharding(tmp_path / "a.toml") == ShardingSpec(mesh=MeshSpec(tensor=2))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", r"no \[mesh\] table"),
        ("[mesh", "not valid TOML"),
        ("tensor = 2", r"tensor is not one of the tables \[mesh\], \[prefill\]"),
        ("[mesh]\ntensors = 2", "tensors is unknown; choose from devices, tensor"),
        ("[mesh]\ntensor = 0", "at least 1"),
        ("[mesh]\ntensor = true", "whole number"),
        ("[mesh]\ntensor = 16", "needs 16 devices, but there are only devices 0 to 7"),
        ("[mesh]\ntensor = 99999999999999", "needs 99999999999999 devices"),
        ("[prefill]\ntensor = 99999999999999\n[decode]", "needs 99999999999999 devices"),
        ("[mesh]\ndevices = [8]", "names device 8"),
        ("[mesh]\ndevices = [0, 0]\ntensor = 2", "twice"),
        ("[mesh]\ndevices = [0, 1, 2]\ntensor = 2", "devices lists 3"),
        ("[mesh]\npipeline = 2\nstage_layers = [30]", "one number for each stage"),
        ("[mesh]\n[rules]\nhead = 'tensor'", "choose from heads, mlp, vocab"),
        ("[mesh]\n[rules]\nheads = 'pipeline'", "choose from tensor, none"),
        ("[mesh]\n[decode]", "not both"),
        ("[prefill]", r"no \[decode\] table"),
        ("[prefill]\ndevices = [0]\n[decode]\ndevices = [0, 1]\ntensor = 2", "both name device 0"),
    ],
)
def test_a_mistake_is_named_with_the_valid_choices(text, message):
    with pytest.raises(ShardingError, match=message):
        places(parse_sharding(text))
