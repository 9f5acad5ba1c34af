"""Fuzzed safetensors files and bundles give their tensors or a `CheckpointError`."""

import base64
import contextlib
import itertools
import json
import re
import shutil
import struct

import numpy as np
import pytest
import safetensors
import xxhash
import zstandard

from infire_jax import CheckpointError, export, verify
from infire_jax.checkpoint import locate, open_tensors
from tests.bundles import FP4, MANIFEST, contents, every_dtype, sealed, stored_bytes, write_safetensors
from tests.mutations import NUMBERS, damaged, damaged_json, dumps, fuzz

PART = "weights/part-00000/0"
NAMES = ("bfloat16", "float32", "int64", "bool", "zeros", "scalar", "empty", FP4, "float8_e4m3fn", "uint8")
LIKELY = (
    "F4",
    "F6_E2M3",
    "U8",
    "I16",
    "C64",
    "__metadata__",
    "weights",
    "a.safetensors",
    [0, 2**50],
    1 << 22,
)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    tensors = {name: array for name, array in every_dtype().items() if name in NAMES}
    folder = write_safetensors(tmp_path_factory.mktemp("model") / "model.safetensors", tensors)
    (folder / "config.json").write_text("{}")
    return folder


def load(folder):
    with contextlib.closing(open_tensors(locate(folder))) as source:
        return {name: source.read(name).tobytes() for name in source.infos}


def manifest_of(bundle):
    return {
        key: value for key, value in json.loads((bundle / MANIFEST).read_bytes()).items() if key != "checksum"
    }


def test_a_safetensors_file_is_refused_or_read_as_its_own_package_reads_it(model, tmp_path):
    file = (model / "model.safetensors").read_bytes()
    end = 8 + int.from_bytes(file[:8], "little")

    def mutate(rng):
        if rng.random() < 0.2:
            return damaged(rng, file)
        header = damaged_json(rng, json.loads(file[8:end]), LIKELY)
        return len(header).to_bytes(8, "little") + header + file[end:]

    def read(data):
        (tmp_path / "model.safetensors").write_bytes(data)
        found = load(tmp_path)
        with contextlib.suppress(safetensors.SafetensorError):  # it is stricter about JSON than Python is
            assert found == stored_bytes(tmp_path)

    outcomes = fuzz(mutate, read, CheckpointError, 600)
    assert outcomes["read"] and outcomes["refused"]


def test_an_index_of_shards_is_refused_or_gives_tensors_of_those_shards(tmp_path):
    tensors = every_dtype()
    shards = {name: f"{number % 2}.safetensors" for number, name in enumerate(NAMES)}
    for shard in set(shards.values()):
        write_safetensors(tmp_path / shard, {name: tensors[name] for name in NAMES if shards[name] == shard})
    expected = stored_bytes(tmp_path)

    def read(data):
        (tmp_path / "model.safetensors.index.json").write_bytes(data)
        assert load(tmp_path).items() <= expected.items()

    outcomes = fuzz(lambda rng: damaged_json(rng, {"weight_map": shards}, LIKELY), read, CheckpointError, 200)
    assert outcomes["read"] and outcomes["refused"]


@pytest.mark.parametrize("name", [MANIFEST, PART, "config.json", "weights/_METADATA"])
def test_any_change_to_a_file_of_a_bundle_is_refused_by_its_name(bundle, name):
    original = (bundle / name).read_bytes()

    def read(data):
        (bundle / name).write_bytes(data)
        if data != original:
            with pytest.raises(CheckpointError, match=re.escape(name)):
                load(bundle)

    assert fuzz(lambda rng: damaged(rng, original), read, (), 40)["read"]


def test_a_manifest_with_a_valid_checksum_is_refused_or_exports_the_original_bytes(bundle, model, tmp_path):
    manifest, expected = manifest_of(bundle), set(stored_bytes(model).values())

    def read(data):
        (bundle / MANIFEST).write_bytes(sealed(data[1:]))
        load(bundle)
        shutil.rmtree(tmp_path / "exported", ignore_errors=True)
        export(bundle, tmp_path / "exported", threads=1)
        assert set(load(tmp_path / "exported").values()) <= expected  # a tensor may have been renamed
        assert contents(tmp_path).keys() == {
            f"{folder}/{name}" for folder in ("bundle", "exported") for name in contents(tmp_path / folder)
        }

    read(dumps(manifest))
    # A reader has a buffer of `block_bytes`, which may be 4 MiB.
    outcomes = fuzz(lambda rng: damaged_json(rng, manifest, LIKELY), read, CheckpointError, 400, 2**24)
    assert outcomes["read"] and outcomes["refused"]


def rebuilt(rng, block):
    """A block with one plane or field changed, whose planes' sizes still add up."""
    width, exponent = block[:2]
    ends = np.cumsum([2 + 4 * width, *struct.unpack_from(f"<{width}I", block, 2)])
    planes, at = [block[start:end] for start, end in itertools.pairwise(ends)], rng.randrange(width)
    match rng.randrange(7):
        case 0:
            exponent = rng.randrange(3)
        case 1:
            planes = rng.choices(planes, k=rng.choice((0, 1, 2, 3, 4, 8)))
        case 2:
            planes[at] = zstandard.compress(bytes(rng.choice((0, 1, 483, 1024, 1 << 22))))
        case 3:  # a frame that declares any size, and any window, and has one run of zeros
            size = struct.pack("<Q", rng.choice((*NUMBERS, 483, 700, 700)) % 2**64)
            run = (rng.choice((483, 700, 2**21 - 1)) << 3 | 3).to_bytes(3, "little")
            planes[at] = zstandard.FRAME_HEADER + b"\xc0" + rng.randbytes(1) + size + run + b"\0"
        case 4:  # a skippable frame
            planes[at] = struct.pack("<II", 0x184D2A50, rng.choice(NUMBERS) % 2**32) + planes[at]
        case _:
            planes[at] = damaged(rng, planes[at])
    return struct.pack(f"<BB{len(planes)}I", len(planes), exponent, *map(len, planes)) + b"".join(planes)


def test_blocks_with_valid_checksums_never_pass_verify_with_wrong_bytes(bundle, model):
    """These reach the decoder, which the checksums otherwise shield."""
    manifest, expected, blocks = manifest_of(bundle), stored_bytes(model), {}
    with (bundle / PART).open("rb") as part:
        for tensor in manifest["tensors"]:
            records = struct.iter_unpack("<IQ", base64.b64decode(tensor["blocks"]))
            blocks[tensor["name"]] = [part.read(size) for size, _ in records]

    def mutate(rng):
        name = rng.choice([name for name in blocks if blocks[name]])
        changed, at = blocks | {name: blocks[name].copy()}, rng.randrange(len(blocks[name]))
        changed[name][at] = rng.choice((damaged, rebuilt, rebuilt))(rng, blocks[name][at])
        for tensor in manifest["tensors"]:
            records = ((len(block), xxhash.xxh3_64_intdigest(block)) for block in changed[tensor["name"]])
            tensor["blocks"] = base64.b64encode(
                b"".join(struct.pack("<IQ", *each) for each in records)
            ).decode()
        data = b"".join(block for each in changed.values() for block in each)
        (bundle / MANIFEST).write_bytes(sealed(dumps(manifest | {"parts": [len(data)]})[1:]))
        return data

    reasons = set()

    def read(data):
        (bundle / PART).write_bytes(data)
        try:
            verify(bundle, threads=1)
        except CheckpointError as error:
            reasons.add(re.search(r"tensor \S+ (.{14})", str(error))[1])
            raise
        assert load(bundle) == expected

    assert fuzz(mutate, read, CheckpointError, 200)["read"]
    assert reasons >= {
        "its header is ",
        "its planes do ",
        "a plane does n",
        "a plane is not",
        "fails its chec",
    }
