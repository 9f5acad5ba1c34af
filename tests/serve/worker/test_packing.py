import numpy as np
import pytest

from infire_jax import Unavailable
from infire_jax.contracts.kv_transfer import KVBlock, KVLayout, LayerLayout
from infire_serve.worker.packing import BlockPacker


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
