"""A block of KV as it travels between workers: only its used positions, checksummed, perhaps compressed."""

import jax
import numpy as np
import xxhash
from einops import rearrange

from infire_jax.contracts.kv_transfer import BLOCK_TOKENS, KVBlock, KVLayout, LayerLayout
from infire_jax.errors import Unavailable
from infire_jax.rpc import worker_pb2 as pb
from unweight import entropy

_LEFT_OUT = b"\0"  # stands for such a layer in the checksum, which so covers which layer each piece is of


def piece_bytes(layer: LayerLayout, tokens: int) -> tuple[int, int]:
    """The sizes of a layer's two pieces before compression: keys and values, or a state and nothing."""
    size = layer.heads * layer.dim * np.dtype(layer.dtype).itemsize
    return (size, 0) if layer.state else (tokens * size, tokens * size)


def block_bytes(layout: KVLayout, tokens: int = BLOCK_TOKENS) -> int:
    """The size of a block in which no layer is left out, before compression."""
    return sum(sum(piece_bytes(layer, tokens)) for layer in layout.layers)


def plain_bytes(layout: KVLayout, message: pb.KVBlock) -> int:
    """The size of a block that has travelled, before compression."""
    sizes = (size for layer in layout.layers for size in piece_bytes(layer, message.stop - message.start))
    return sum(size for size, piece in zip(sizes, message.pieces, strict=True) if piece)


class BlockPacker:
    """Packs and unpacks blocks, for one thread at a time. Keys and values differ, so they are coded apart."""

    def __init__(self, layout: KVLayout) -> None:
        self._layout = layout
        self._encoder, self._decoder = entropy.Encoder(), entropy.Decoder()

    def pack(self, block: KVBlock, compress: bool) -> pb.KVBlock:
        """The block as a message. It waits for the devices."""
        checksum, pieces = xxhash.xxh3_64(seed=block.start), []
        for layer, array in zip(self._layout.layers, jax.device_get(list(block.layers)), strict=True):
            if array is None:
                pieces += [b"", b""]
                checksum.update(_LEFT_OUT)
                continue
            dtype, bits = np.dtype(layer.dtype), array.view(_bits(layer))
            halves = (
                (bits, bits[:0]) if layer.state else rearrange(bits, "page h half t d -> half page t h d")
            )
            for half, size in zip(halves, piece_bytes(layer, block.stop - block.start), strict=True):
                data = half.ravel().view(np.uint8)[:size]
                checksum.update(data.data)
                pieces.append(self._encoder.encode(data, dtype) if compress and size else data.tobytes())
        return pb.KVBlock(
            start=block.start,
            stop=block.stop,
            pieces=pieces,
            compressed=compress,
            checksum=checksum.intdigest(),
        )

    def unpack(self, message: pb.KVBlock) -> KVBlock:
        """The block of a message. Raises `Unavailable` unless these are the bits that were packed."""
        try:
            return KVBlock(message.start, message.stop, self._layers(message))
        except ValueError as error:
            raise Unavailable(
                f"the KV of positions {message.start} to {message.stop} is damaged: {error}"
            ) from None

    def _layers(self, message: pb.KVBlock) -> list[np.ndarray | None]:
        layout, tokens, pieces = self._layout, message.stop - message.start, list(message.pieces)
        if not 0 < tokens <= BLOCK_TOKENS or len(pieces) != 2 * len(layout.layers):
            raise ValueError("it does not have a block's shape")
        checksum, arrays = xxhash.xxh3_64(seed=message.start), list[np.ndarray | None]()
        for layer, *pair in zip(layout.layers, pieces[::2], pieces[1::2], strict=True):
            if not any(pair):
                arrays.append(None)
                checksum.update(_LEFT_OUT)
                continue
            halves = np.zeros((2, 1 if layer.state else BLOCK_TOKENS, layer.heads, layer.dim), _bits(layer))
            for piece, half, size in zip(pair, halves, piece_bytes(layer, tokens), strict=True):
                data = half.ravel().view(np.uint8)[:size]
                if message.compressed and size:
                    self._decoder.decode(np.frombuffer(piece, np.uint8), data)
                elif len(piece) == size:
                    data[:] = np.frombuffer(piece, np.uint8)
                else:
                    raise ValueError(f"a piece has {len(piece)} bytes, not {size}")
                checksum.update(data.data)
            if layer.state:
                arrays.append(halves[0])
            else:
                by_page = rearrange(halves, "half (page t) h d -> page h half t d", t=layout.page_size)
                arrays.append(np.ascontiguousarray(by_page))
        if checksum.intdigest() != message.checksum:
            raise ValueError("its checksum does not match")
        return arrays


def _bits(layer: LayerLayout) -> np.dtype:
    return np.dtype(f"u{np.dtype(layer.dtype).itemsize}")
