import numpy as np
import pytest
from google.protobuf.message import DecodeError

from infire_jax import Unavailable
from infire_jax.contracts.kv_transfer import KVBlock, KVLayout, LayerLayout
from infire_jax.rpc import worker_pb2 as pb
from infire_serve.worker import parts
from infire_serve.worker.packing import BlockPacker, plain_bytes
from tests.mutations import NUMBERS, damaged, fuzz


def block_of(dtype, page_size, tokens):
    """Random bits, so with every NaN and subnormal number."""
    shape = (3, 128 // page_size, 2, 2, page_size, 8)
    size = np.dtype(dtype).itemsize
    layers = np.random.default_rng(0).integers(0, 256**size, shape, f"u{size}")
    layers *= np.arange(128).reshape(-1, 1, 1, page_size, 1) < tokens
    return BlockPacker(KVLayout("", page_size, (LayerLayout(2, 8, dtype),) * 3)), KVBlock(
        256, 256 + tokens, list(layers)
    )


@pytest.mark.parametrize("compress", [False, True])
@pytest.mark.parametrize(
    ("dtype", "page_size", "tokens"), [("bfloat16", 16, 128), ("float16", 64, 1), ("float32", 16, 37)]
)
def test_a_block_arrives_bit_for_bit_and_only_its_used_part_travels(dtype, page_size, tokens, compress):
    packer, block = block_of(dtype, page_size, tokens)
    message = packer.pack(block, compress)
    arrived = packer.unpack(message)
    assert (arrived.start, arrived.stop) == (256, 256 + tokens)
    np.testing.assert_array_equal(arrived.layers, block.layers, strict=True)
    assert compress or sum(map(len, message.pieces)) == 3 * 2 * 2 * 8 * tokens * np.dtype(dtype).itemsize


@pytest.mark.parametrize("compress", [False, True])
@pytest.mark.parametrize("damage", ["bit", "short", "swapped", "missing", "moved", "endless", "flag"])
def test_damage_is_found(compress, damage):
    packer, block = block_of("bfloat16", 16, 100)
    message = packer.pack(block, compress)
    pieces = message.pieces
    match damage:
        case "bit":
            pieces[5] = pieces[5][:-1] + bytes([pieces[5][-1] ^ 1])
        case "short":
            pieces[0] = pieces[0][:-2]
        case "swapped":
            pieces[0], pieces[1] = pieces[1], pieces[0]
        case "missing":
            del pieces[5]
        case "moved":
            message.start, message.stop = 128, 228
        case "endless":
            message.stop = 2**32 - 1
        case "flag":
            message.compressed = not compress
    with pytest.raises(Unavailable, match="is damaged"):
        packer.unpack(message)


MIXED = KVLayout("", 16, (*[LayerLayout(2, 8, "bfloat16")] * 3, LayerLayout(2, 4, "float32", state=True)))


def mixed_block():
    """With a layer that is left out and a recurrent one. It has few values, so that zstd shrinks it."""
    random = np.random.default_rng(0)
    layers = random.choice(np.array([0x3F80, 0xBF00, 0x4049], np.uint16), (2, 8, 2, 2, 16, 8))
    layers *= np.arange(128).reshape(-1, 1, 1, 16, 1) < 20
    return KVBlock(128, 148, [None, *layers, random.integers(0, 2**32, (1, 2, 4), np.uint32)])


@pytest.mark.parametrize("compress", [False, True])
def test_kv_that_has_moved_into_a_layer_that_was_left_out_is_found(compress):
    message = BlockPacker(MIXED).pack(mixed_block(), compress)
    message.pieces[:4] = [*message.pieces[2:4], b"", b""]
    with pytest.raises(Unavailable, match="its checksum does not match"):
        BlockPacker(MIXED).unpack(message)


@pytest.mark.parametrize("compress", [False, True])
def test_a_fuzzed_block_is_refused_or_has_the_bits_that_were_sent(compress, monkeypatch):
    packer, block = BlockPacker(MIXED), mixed_block()
    sent = pb.PrefillResponse(block=packer.pack(block, compress))
    monkeypatch.setattr(parts, "PART_BYTES", 100)

    def mutate(rng):
        response = pb.PrefillResponse.FromString(sent.SerializeToString())
        pieces = list(response.block.pieces)
        one, other, count = rng.randrange(len(pieces)), rng.randrange(len(pieces)), rng.randrange(3)
        match rng.randrange(7):
            case 0 | 1:
                return damaged(rng, sent.SerializeToString())
            case 2 | 3:
                pieces[one] = damaged(rng, pieces[one])
            case 4:
                moved, pieces[one : one + count] = pieces[one : one + count], []
                pieces[other:other] = rng.choice((moved, moved, [], moved * 2, [b""] * count))
            case 5:
                setattr(response.block, rng.choice(("start", "stop")), rng.choice((*NUMBERS, 147)) % 2**32)
            case 6:
                response.block.compressed = not compress
        response.block.pieces[:] = pieces
        return response.SerializeToString()

    def read(data):
        try:
            arriving = parts.split(pb.PrefillResponse.FromString(data))
        except DecodeError:  # gRPC refuses a whole message that does not parse, but cannot look into parts
            arriving = [pb.PrefillResponse(part=pb.Part(data=data, last=True))]
        for response in parts.joined(arriving, 2**16):
            arrived = packer.unpack(response.block)
            np.testing.assert_equal(vars(arrived), vars(block))
            assert plain_bytes(MIXED, response.block) == 2 * 2 * 20 * 32 + 32

    read(sent.SerializeToString())
    outcomes = fuzz(mutate, read, Unavailable, 500)
    assert outcomes["read"] and outcomes["refused"]
