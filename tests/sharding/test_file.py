import tomllib
import tracemalloc
from pathlib import Path

import jax
import pytest

from infire_sharding import MeshSpec, ShardingError, ShardingSpec, parse_sharding, read_sharding, stage_meshes
from tests.mutations import damaged, dumps, fuzz, reshaped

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
        (f"[mesh]\ndevices = {'[' * 5000}", "nested too deeply"),
        (f"[mesh]\ntensor = {'9' * 5000}", "a number that is too long"),
        (f"[mesh]\ntensor = {'9' * 4000}\nexpert = {'9' * 4000}", "tensor must be a whole number"),
        (f"[mesh]\ndevices = [0x{'f' * 5000}]", "devices must be a list of whole numbers"),
        (f"[mesh]\n[rules]\nheads = [0x{'f' * 5000}]", "choose from tensor, none"),
        (f"[mesh]\n{'a.' * 2000}a = 1", "line 2 has a key of more than 64 parts"),
        (f"[mesh]\n{'a.' * 63}a = 1", "the key a is unknown"),
    ],
    ids=lambda value: value[:40],
)
def test_a_mistake_is_named_with_the_valid_choices(text, message):
    with pytest.raises(ShardingError, match=message):
        places(parse_sharding(text))


def test_a_file_at_the_limit_is_read_and_a_larger_one_is_refused_unread(tmp_path):
    (path := tmp_path / "a.toml").write_text("[mesh] #".ljust(2**21))
    assert read_sharding(path) == ShardingSpec(mesh=MeshSpec())
    for size in (2**21 + 1, 10 * 2**21):
        path.write_text("[mesh] #".ljust(size))
        tracemalloc.start()
        with pytest.raises(ShardingError, match="more than 2,097,152 bytes"):
            read_sharding(path)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert peak < 2**22


@pytest.mark.parametrize("size", [100, 1000])
def test_free_devices_are_found_with_work_in_proportion_to_their_number(size):
    compared = []

    class Device(int):
        __hash__ = int.__hash__

        def __eq__(self, other):
            compared.append(other)
            return int(self) == other

    assert MeshSpec(tensor=size).avoiding([*map(Device, range(size))]).devices == (*range(size, 2 * size),)
    assert len(compared) <= size


def as_toml(value):
    if isinstance(value, dict):
        return b"{%s}" % b", ".join(dumps(key) + b" = " + as_toml(item) for key, item in value.items())
    return b"[%s]" % b", ".join(map(as_toml, value)) if isinstance(value, list) else dumps(value)


def test_a_fuzzed_file_gives_meshes_or_is_refused(tmp_path):
    files, path = [each.read_bytes() for each in sorted(EXAMPLES.glob("*.toml"))], tmp_path / "a.toml"
    files.append(b"[mesh]\npipeline = 2\ndevices = [3, 1]\nstage_layers = [1, 2]\n[rules]\nvocab = 'none'\n")
    literals = (
        b"0x" + b"f" * 5000,
        b"1979-05-27T07:32:00-23:59",
        b"00:00:60",
        b"inf",
        b"{a.b = 1}",
        b"65536",
    )

    def mutate(rng):
        if rng.random() < 0.4:
            return damaged(rng, rng.choice(files).decode().encode(rng.choice(("utf-8", "utf-8", "utf-16"))))
        tables = reshaped(rng, tomllib.loads(rng.choice(files).decode()), ["literal"])
        members = tables.items() if isinstance(tables, dict) else [("mesh", tables)]
        text = b"\n".join(dumps(name) + b" = " + as_toml(table) for name, table in members)
        return text.replace(b'"literal"', rng.choice(literals))

    def read(data):
        path.write_bytes(data)
        assert all(places(read_sharding(path)).values())

    outcomes = fuzz(mutate, read, ShardingError, 400, spare_bytes=2**24)  # a list of the most devices allowed
    assert outcomes["read"] and outcomes["refused"]
