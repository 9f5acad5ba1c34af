"""The distribution codec: independent blocks of byte planes, each Huffman-coded by zstd.

A block describes itself, so decoding needs only its length. Blocks that were ever written must stay
readable: docs/bundles.md specifies them. The encoder's choices may change freely.
"""

import struct
from collections.abc import Iterable
from typing import NamedTuple

import ml_dtypes
import numpy as np
import zstandard

WIDTHS = (1, 2, 4, 8)
MAX_OVERHEAD = 2 + 4 * max(WIDTHS)  # a coded block outgrows its data by at most its header
PROBE_BYTES = 1 << 14
SIGN_AND_MANTISSA = np.uint16(0x807F)

# Exponents are close to independent draws, so a short match costs more than the symbols it replaces:
# zstd's ordinary levels end 2 to 4 points larger. These settings still find runs, such as zero padding.
HUFFMAN = zstandard.ZstdCompressionParameters(
    strategy=zstandard.STRATEGY_FAST, min_match=7, hash_log=6, window_log=17
)


class Split(NamedTuple):
    """How elements become planes. Plane k holds byte k of every element, least significant first."""

    width: int
    exponent: bool = False  # the top two planes hold the sign with 7 mantissa bits, and the 8 exponent bits

    @classmethod
    def of(cls, dtype: np.dtype) -> "Split":
        if dtype == np.complex64:
            return cls(4, True)
        return cls(dtype.itemsize, dtype in (ml_dtypes.bfloat16, np.float32))

    def planes(self, data: np.ndarray) -> list[np.ndarray]:
        """Of flat bytes."""
        if self.width == 1:
            return [data]
        planes = []
        for lane in data.view("<u2").reshape(-1, self.width // 2).T:
            low, high = lane.astype(np.uint8), (lane >> 8).astype(np.uint8)
            planes += [low, high]
        if self.exponent:
            planes[-2:] = (low & 0x7F) | (high & 0x80), (high + high) | (low > 0x7F).view(np.uint8)
        return planes


class Encoder:
    """For one thread at a time."""

    def __init__(self) -> None:
        self._huffman = zstandard.ZstdCompressor(compression_params=HUFFMAN)
        self._matching = zstandard.ZstdCompressor(level=3)

    def encode(self, data: np.ndarray, dtype: np.dtype) -> bytes:
        """One block, from the flat bytes of whole elements of `dtype`."""
        split, compressor = Split.of(dtype), self._huffman
        if dtype.kind in "biu":
            # Integers may be packed codes, whose bytes are all alike, or indices and masks, which repeat.
            # The first choice decodes fastest, so another must win by 3% on a sample.
            choices = [(way, zstd) for way in (Split(1), split) for zstd in (self._huffman, self._matching)]
            sizes = [len(_encode(data[:PROBE_BYTES], *choice)) for choice in choices]
            split, compressor = choices[0 if min(sizes) > 0.97 * sizes[0] else sizes.index(min(sizes))]
        return _encode(data, split, compressor)


def _encode(data: np.ndarray, split: Split, compressor: zstandard.ZstdCompressor) -> bytes:
    stored: list[bytes | memoryview] = []
    for plane in split.planes(data):
        frame = compressor.compress(plane.data)
        stored.append(frame if len(frame) < plane.size else plane.data)
    return b"".join([struct.pack(f"<BB{split.width}I", *split, *map(len, stored)), *stored])


class Decoder:
    """For one thread at a time. It keeps its scratch, which then stays in that core's cache."""

    def __init__(self) -> None:
        self._zstd = zstandard.ZstdDecompressor()
        self._scratch = np.empty((2, 0), np.uint16)

    def decode(self, block: np.ndarray, out: np.ndarray) -> None:
        """Fill the flat bytes `out`. A malformed block raises ValueError; a wrong one needs a checksum."""
        split, stored = _parse(block, out.size)
        count = out.size // split.width
        planes = [plane if plane.size == count else self._inflate(plane, count) for plane in stored]
        if split.width == 1:
            out[:] = planes[0]
            return
        if self._scratch.shape[1] < count:
            self._scratch = np.empty((2, count), np.uint16)
        low, high = self._scratch[:, :count]
        lanes = out.view("<u2").reshape(count, -1)
        for lane in range(split.width // 2):
            # Separate casts and a multiply are NumPy's vectorised loops; a mixed-type call or a 16-bit
            # shift takes over twice as long.
            np.copyto(high, planes[2 * lane + 1])
            if split.exponent and 2 * lane + 2 == split.width:
                np.copyto(low.view(np.int16), planes[2 * lane].view(np.int8))  # extends the sign to bit 15
                low &= SIGN_AND_MANTISSA
                high *= np.uint16(1 << 7)
            else:
                np.copyto(low, planes[2 * lane])
                high *= np.uint16(1 << 8)
            np.bitwise_or(low, high, out=lanes[:, lane])

    def _inflate(self, frame: np.ndarray, count: int) -> np.ndarray:
        try:
            # zstd allocates what the frame declares, and then holds the frame to it.
            if zstandard.frame_content_size(frame.data) != count:
                raise ValueError(f"a plane does not declare {count} bytes")
            return np.frombuffer(self._zstd.decompress(frame.data, allow_extra_data=False), np.uint8)
        except zstandard.ZstdError as error:
            raise ValueError(f"a plane is not a zstd frame: {error}") from error


def _parse(block: np.ndarray, nbytes: int) -> tuple[Split, list[np.ndarray]]:
    width, exponent = block[:2].tolist() if block.size >= 2 else (0, 0)
    start = 2 + 4 * width
    if width not in WIDTHS or exponent > (width > 1) or nbytes % width or not nbytes or block.size < start:
        raise ValueError("its header is not valid")
    sizes = struct.unpack_from(f"<{width}I", block.data, 2)
    if start + sum(sizes) != block.size or max(sizes) > nbytes // width:
        raise ValueError("its planes do not add up to its size")
    planes = []
    for size in sizes:
        planes.append(block[start : start + size])
        start += size
    return Split(width, bool(exponent)), planes


def plane_entropies(chunks: Iterable[np.ndarray], dtype: np.dtype) -> list[float]:
    """The entropy of each plane's bytes, in bits, over a tensor that comes as chunks of flat bytes."""
    split = Split.of(dtype)
    counts = np.zeros((split.width, 256), np.int64)
    for chunk in chunks:
        counts += [np.bincount(plane, minlength=256) for plane in split.planes(chunk)]
    shares = [row[row > 0] / row.sum() for row in counts]
    return [float(share @ np.log2(1 / share)) for share in shares]
