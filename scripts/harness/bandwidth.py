"""How fast the host's cores can read memory, which bounds the decode of one request."""

import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np

BYTES = 1 << 30  # far more than any cache
PASSES = 8


def read_bandwidth(threads: int) -> float:
    """Read bandwidth in bytes a second, at best. NumPy's maximum is a vector loop, free of the GIL."""
    parts, seconds = np.array_split(np.ones(BYTES // 4, np.uint32), threads), []
    with ThreadPoolExecutor(threads) as readers:
        for _ in range(PASSES):
            start = time.perf_counter()
            list(readers.map(np.max, parts))
            seconds.append(time.perf_counter() - start)
    return BYTES / min(seconds)
