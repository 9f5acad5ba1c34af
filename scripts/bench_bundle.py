"""Measures a BF16 model's bundle beside ZipNN and plain zstd: size, speed, memory and the cost at load.

    python scripts/bench_bundle.py HuggingFaceTB/SmolLM2-1.7B-Instruct --zipnn --llm

Every codec gets the same threads. The bundle's times include its files and checksums; the others work
from memory to memory, one tensor at a time. `--zipnn` needs `pip install zipnn`, which brings torch.
"""

import argparse
import concurrent.futures
import contextlib
import gc
import importlib
import itertools
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import zstandard

import infire_jax
from infire_jax.checkpoint import TensorSource, locate, open_tensors
from infire_jax.checkpoint.bundle import Bundle, thread_count
from infire_jax.checkpoint.manifest import describe_file
from infire_jax.checkpoint.source import as_bytes
from unweight import entropy

ZSTD_BLOCK_BYTES = 1 << 17  # frames of one block, which zstd decodes within the cache: its best case
COMPRESS = """
import resource, sys, time, infire_jax.bundle.parts
start = time.perf_counter()
infire_jax.compress(sys.argv[1], sys.argv[2], threads=int(sys.argv[3]))
peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
print(time.perf_counter() - start, peak)
"""


class Zstd:
    """zstd on independent chunks, over a pool of threads."""

    def __init__(self, pool: concurrent.futures.Executor, chunk_bytes: int, **settings: Any) -> None:
        self._pool, self._chunk_bytes, self._settings = pool, chunk_bytes, settings
        self._local = threading.local()

    def compress(self, data: np.ndarray) -> list[bytes]:
        chunks = [data[start : start + self._chunk_bytes] for start in range(0, data.size, self._chunk_bytes)]
        return list(self._pool.map(self._compress, chunks))

    def _compress(self, chunk: np.ndarray) -> bytes:
        if not hasattr(self._local, "compressor"):
            self._local.compressor = zstandard.ZstdCompressor(**self._settings)
        return self._local.compressor.compress(chunk.data)

    def decode_and_drop(self, frames: list[bytes], threads: int) -> None:
        """The least that zstd can do: one task a thread, and no output kept."""

        def decode(share: list[bytes]) -> None:
            decompressor = zstandard.ZstdDecompressor()
            for frame in share:
                decompressor.decompress(frame)

        list(self._pool.map(decode, [frames[index::threads] for index in range(threads)]))


def timed(function: Callable[..., Any], *arguments: Any) -> tuple[float, Any]:
    start = time.perf_counter()
    result = function(*arguments)
    return time.perf_counter() - start, result


def in_new_process(program: str, *arguments: object) -> list[float]:
    command = [sys.executable, "-c", program, *map(str, arguments)]
    return [
        float(word) for word in subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout.split()
    ]


def tensors(source: TensorSource) -> Iterator[np.ndarray]:
    return (as_bytes(source.read(name)) for name in source.infos)


def read_all(opener: Callable[[], TensorSource]) -> None:
    with contextlib.closing(opener()) as source:
        for name in source.infos:
            source.read(name)


def start_llm(model: Path) -> float:
    gc.collect()  # the previous model
    seconds, llm = timed(lambda: infire_jax.LLM(model, max_model_len=256, kv_cache_tokens=256))
    llm.close()
    return seconds


def measure_zstd(source: TensorSource, zstd: Zstd, threads: int) -> np.ndarray:
    totals = np.zeros(3)
    for data in tensors(source):
        seconds, frames = timed(zstd.compress, data)
        totals += sum(map(len, frames)), seconds, timed(zstd.decode_and_drop, frames, threads)[0]
    return totals


def measure_zipnn(source: TensorSource, threads: int) -> np.ndarray:
    codec = importlib.import_module("zipnn").ZipNN(bytearray_dtype="bfloat16", threads=threads)
    totals = np.zeros(3)
    for data in tensors(source):
        seconds, coded = timed(codec.compress, bytearray(data.data))  # it rearranges its input in place
        back_seconds, back = timed(codec.decompress, coded)
        if not np.array_equal(np.frombuffer(back, np.uint8), data):
            raise SystemExit("ZipNN did not return its input")
        totals += len(coded), seconds, back_seconds
    return totals


def report_load(title: str, rounds: list[tuple[float, float, float]]) -> None:
    """Print the cost at load. Each round has a ratio of its own, since a shared machine's speed drifts."""
    plain, bundled, alone = np.array(rounds).T
    ratios = (bundled - plain) / alone
    print(
        f"{title}: {np.median(plain):.2f} s from safetensors, {np.median(bundled):.2f} s from the bundle,"
        f" {np.median(alone):.2f} s for zstd alone on the exponents. The bundle adds"
        f" {np.median(ratios):.2f} times that (rounds: {ratios.min():.2f} to {ratios.max():.2f})"
    )


def benchmark(args: argparse.Namespace, bundle: Path, pool: concurrent.futures.Executor) -> None:
    model, threads = locate(args.model), args.threads
    for path in model.glob("*.safetensors"):
        describe_file(path)  # warms the page cache in small reads: a child's peak memory starts from ours
    compress_seconds, peak = in_new_process(COMPRESS, model, bundle, threads)
    summary = infire_jax.verify(bundle, against=model)
    with contextlib.closing(open_tensors(model)) as source:
        huffman = Zstd(pool, ZSTD_BLOCK_BYTES, compression_params=entropy.HUFFMAN)
        exponents = ((data.view("<u2") >> 7).astype(np.uint8) for data in tensors(source))
        frames = list(itertools.chain.from_iterable(map(huffman.compress, exponents)))

        def alone() -> float:
            return timed(huffman.decode_and_drop, frames, threads)[0]

        rounds = [
            (
                timed(read_all, lambda: open_tensors(model))[0],
                timed(read_all, lambda: Bundle(bundle, threads))[0],
                alone(),
            )
            for _ in range(args.rounds)
        ]
        bundled = statistics.median(times[1] for times in rounds)
        rows = {"bundle": np.array([summary.bundle_bytes, compress_seconds, bundled])}
        if args.zipnn:
            rows["ZipNN"] = measure_zipnn(source, threads)
        rows["zstd -3"] = measure_zstd(source, Zstd(pool, 1 << 20, level=3), threads)
        small = sum((model / name).stat().st_size for name in source.model_files)
    total = summary.safetensors_bytes
    print(f"{args.model}: {total:,} bytes of safetensors, {threads} threads")
    print(f"{'codec':8} {'size':>7} {'compress':>12} {'decompress':>12}")
    for name, (size, forth, back) in rows.items():
        print(f"{name:8} {size / total:7.2%} {total / forth / 1e9:7.2f} GB/s {total / back / 1e9:7.2f} GB/s")
    print(f"With config and tokenizer on both sides: {(summary.bundle_bytes + small) / (total + small):.2%}")
    print(f"Peak memory of compress: {peak / 1e6:.0f} MB")
    report_load("Reading every tensor", rounds)
    if args.llm:
        start_llm(model)  # imports and compiles
        report_load(
            "Starting LLM", [(start_llm(model), start_llm(bundle), alone()) for _ in range(args.rounds)]
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model", metavar="MODEL")
    parser.add_argument("--threads", type=int, default=thread_count(None))
    parser.add_argument("--rounds", type=int, default=5, help="load times are the median of this many")
    parser.add_argument("--zipnn", action="store_true", help="also measure ZipNN")
    parser.add_argument("--llm", action="store_true", help="also time LLM(...), on its default threads")
    args = parser.parse_args()
    with (
        tempfile.TemporaryDirectory() as scratch,
        concurrent.futures.ThreadPoolExecutor(args.threads) as pool,
    ):
        benchmark(args, Path(scratch) / "bundle", pool)


if __name__ == "__main__":
    main()
