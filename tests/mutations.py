"""Seeded fuzzing: ways to damage real input, and a loop that expects a result or one of our errors for each.

INFIRE_FUZZ=100 makes every fuzz test a hundred times as long. A failure names the seed that gave it.
"""

import bisect
import collections
import copy
import json
import os
import random
import signal
import traceback
import tracemalloc

LONGER = int(os.environ.get("INFIRE_FUZZ", "1"))
HANG_SECONDS = 60  # of this process's CPU, for an input that should take a millisecond

NUMBERS = (
    -1,
    0,
    1,
    2,
    3,
    7,
    8,
    64,
    255,
    256,
    *(2**bits + step for bits in (31, 32, 63, 64) for step in (-1, 0)),
)
TEXTS = ("", " ", "x", "é", "\0", "\n", "\ud800", "\udce9", "\U0001f600", ".", "..", "/", "a/b", "x" * 5000)
# What `dumps` writes for these strings, since `json` could not write it.
UNWRITABLE = {
    "<digits>": "9" * 5000,
    "<nearly too many digits>": "9" * 4300,
    "<overflow>": "1e999",
    **{f"<{depth} lists>": "[" * depth + "]" * depth for depth in (400, 900, 20_000)},
}
VALUES = (
    *NUMBERS,
    *TEXTS,
    *UNWRITABLE,
    None,
    True,
    False,
    0.5,
    1e308,
    float("nan"),
    [],
    [[]],
    [0],
    {},
    {"": {}},
)
TOKENS = (
    *(bytes([byte]) for byte in b"\0\xff\x80\n\r\t \"'\\,;|[]{}:=.-#"),
    b"\xef\xbb\xbf",
    b"\\ud800",
    b"e999",
)


def damaged(rng, data):
    """Bytes with a few flipped, replaced, added, repeated, moved or cut off."""
    data = bytearray(data)
    for _ in range(rng.choice((1, 1, 1, 2, 5))):
        # Headers stand at the front, and deserve more than their share.
        at = rng.randrange(min(len(data), rng.choice((16, len(data), len(data)))) + 1)
        size = rng.choice((1, 2, 4, 8, 40))
        match rng.randrange(8):
            case 0 | 1 if at < len(data):
                data[at] ^= 1 << rng.randrange(8)
            case 2:
                data[at : at + size] = (rng.choice(NUMBERS) % 256**size).to_bytes(size, "little")
            case 3:
                data[at : at + rng.randrange(2)] = rng.choice(TOKENS) * rng.choice((1, 1, 1, 2, 5000))
            case 4:
                del data[at : at + size]
            case 5:
                data[at:at] = data[at : at + size] * rng.choice((1, 2, 1500))
            case 6:
                data[at : at + size] = data[rng.randrange(len(data) + 1) :][:size]
            case _:
                del data[at:]
    return bytes(data)


def reshaped(rng, document, values=()):
    """A copy of JSON's lists and dicts, with a few members replaced, nudged, renamed, repeated or removed."""
    root = [copy.deepcopy(document)]
    for _ in range(rng.choice((1, 1, 1, 2, 4))):
        places = list(_places(root))
        holder, key = rng.choice(places)
        old, (other, its_key) = holder[key], rng.choice(places)
        match rng.randrange(8):
            case 0 if holder is not root:
                del holder[key]
            case 1:
                holder[key] = copy.deepcopy(other[its_key])
            case 2 if isinstance(holder, dict):
                holder[rng.choice((*TEXTS, str(its_key)))] = holder.pop(key)
            case 2 if holder is not root:
                holder.insert(rng.randrange(len(holder)), copy.deepcopy(old))
            case 3 | 4 if type(old) is int:
                holder[key] = rng.choice((old + 1, old - 1, old * 2, old // 2, old << 20, -old, str(old)))
            case 3 | 4 if isinstance(old, str):
                holder[key] = rng.choice((old[1:], old.upper(), old + rng.choice(TEXTS)))
            case 5 if values:
                holder[key] = copy.deepcopy(rng.choice(values))
            case _:
                holder[key] = copy.deepcopy(rng.choice(VALUES))
    return root[0]


def dumps(document):
    """JSON on one line, with the `UNWRITABLE` values in it."""
    text = json.dumps(document, separators=(",", ":"))
    for name, raw in UNWRITABLE.items():
        text = text.replace(f'"{name}"', raw)
    return text.encode()


def damaged_json(rng, document, values=()):
    """JSON that is damaged either in its bytes or in its structure."""
    return damaged(rng, dumps(document)) if rng.random() < 0.3 else dumps(reshaped(rng, document, values))


def nearly_too_deep():
    """JSON lists of each depth around the greatest that `json` reads at this depth of the stack."""

    def nested(depth):
        return b"[" * depth + b"]" * depth

    def fails(depth):
        try:
            return not json.loads(nested(depth))
        except RecursionError:
            return True

    least = bisect.bisect(range(200_000), False, lo=2, key=fails)
    return [nested(depth) for depth in range(least - 40, least + 2)]


def fuzz(mutate, read, errors, rounds, spare_bytes=2**20, bytes_per_byte=100):
    """Have `read` take what `mutate(rng)` gives, and count how often it was "read" and "refused".

    It may raise only `errors`. Beyond `spare_bytes`, its memory must be in proportion to that input's length.
    """

    def hangs(*_):
        raise TimeoutError("it hangs")

    def attempt(seed, given):
        """Whether its memory was in proportion."""
        signal.setitimer(signal.ITIMER_PROF, HANG_SECONDS)
        tracemalloc.start()
        try:
            read(given)
            outcomes["read"] += 1
        except errors:
            outcomes["refused"] += 1
        except Exception as error:
            kind = (type(error), *traceback.extract_tb(error.__traceback__)[-1][:2])
            faults.setdefault(kind, f"seed {seed}: {traceback.format_exc(-4)[:1500]}")
        finally:
            peak = tracemalloc.get_traced_memory()[1]
            tracemalloc.stop()
            signal.setitimer(signal.ITIMER_PROF, 0)
        return peak <= spare_bytes + bytes_per_byte * len(given)

    outcomes, faults, handler = collections.Counter(), {}, signal.signal(signal.SIGPROF, hangs)
    try:
        for seed in range(rounds * LONGER):
            given = mutate(random.Random(seed))
            # A second try, since now and then Python rebuilds its own table of interned strings.
            if not attempt(seed, given) and not attempt(seed, given):
                faults.setdefault(
                    "memory", f"seed {seed}: {len(given):,} bytes of input took too much memory"
                )
    finally:
        signal.signal(signal.SIGPROF, handler)
    assert not faults, "\n".join(faults.values())
    return outcomes


def _places(holder):
    for key in list(holder) if isinstance(holder, dict) else range(len(holder)):
        yield holder, key
        if isinstance(holder[key], dict | list):
            yield from _places(holder[key])
