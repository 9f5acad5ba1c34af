"""A block of KV as it travels between workers: only its used positions, checksummed, perhaps compressed."""

import jax
import numpy as np
import xxhash

from infire_jax.errors import Unavailable
from infire_jax.handover.contract import BLOCK_TOKENS, KVBlock, KVLayout
from infire_jax.rpc import worker_pb2 as pb
from unweight import entropy


def token_bytes(layout: KVLayout) -> int:
    return layout.layers * 2 * layout.kv_heads * layout.head_dim * np.dtype(layout.dtype).itemsize


class BlockPacker:
    """For one thread at a time. Keys and values are coded apart, since their exponents differ."""

    def __init__(self, layout: KVLayout) -> None:
        self._layout, self._dtype = layout, np.dtype(layout.dtype)
        self._bits = np.dtype(f"u{self._dtype.itemsize}")
        self._encoder, self._decoder = entropy.Encoder(), entropy.Decoder()

    def pack(self, block: KVBlock, compress: bool) -> pb.KVBlock:
        """Waits for the devices."""
        layout, tokens = self._layout, block.stop - block.start
        checksum, pieces = xxhash.xxh3_64(seed=block.start), []
        for layer in jax.device_get(list(block.layers)):
            if layer is None:
                pieces += [b"", b""]
                continue
            by_token = np.ascontiguousarray(layer.view(self._bits).transpose(2, 0, 3, 1, 4))
            for half in by_token.reshape(2, BLOCK_TOKENS, layout.kv_heads, layout.head_dim):
                data = half[:tokens].reshape(-1).view(np.uint8)
                checksum.update(data.data)
                pieces.append(self._encoder.encode(data, self._dtype) if compress else data.tobytes())
        return pb.KVBlock(
            start=block.start,
            stop=block.stop,
            pieces=pieces,
            compressed=compress,
            checksum=checksum.intdigest(),
        )

    def unpack(self, message: pb.KVBlock) -> KVBlock:
        """Raises `Unavailable` unless these are the bits that were packed."""
        try:
            return KVBlock(message.start, message.stop, self._layers(message))
        except ValueError as error:
            raise Unavailable(
                f"the KV of positions {message.start} to {message.stop} is damaged: {error}"
            ) from None

    def _layers(self, message: pb.KVBlock) -> list[np.ndarray | None]:
        layout, tokens = self._layout, message.stop - message.start
        if not 0 < tokens <= BLOCK_TOKENS or len(message.pieces) != 2 * layout.layers:
            raise ValueError("it does not have a block's shape")
        pages, heads, dim = BLOCK_TOKENS // layout.page_size, layout.kv_heads, layout.head_dim
        layers = np.empty((layout.layers, pages, heads, 2, layout.page_size, dim), self._bits)
        half = np.zeros((pages, layout.page_size, heads, dim), self._bits)
        data = half.reshape(BLOCK_TOKENS, -1)[:tokens].reshape(-1).view(np.uint8)
        checksum = xxhash.xxh3_64(seed=message.start)
        sent = [False] * layout.layers
        pieces = list(message.pieces)
        for index, piece in enumerate(pieces):
            if not (piece or pieces[index ^ 1]):
                continue
            if message.compressed:
                self._decoder.decode(np.frombuffer(piece, np.uint8), data)
            elif len(piece) == data.size:
                data[:] = np.frombuffer(piece, np.uint8)
            else:
                raise ValueError(f"a piece has {len(piece)} bytes, not {data.size}")
            checksum.update(data.data)
            layers[index // 2, :, :, index % 2] = half.swapaxes(1, 2)
            sent[index // 2] = True
        if checksum.intdigest() != message.checksum:
            raise ValueError("its checksum does not match")
        return [layer if present else None for layer, present in zip(layers, sent, strict=True)]
