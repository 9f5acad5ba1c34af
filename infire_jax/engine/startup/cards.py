"""Which of a machine's NVIDIA cards a process takes. That is settled before JAX would open them all."""

import contextlib
import dataclasses
import errno
import os
import socket
import subprocess
from collections.abc import Sequence

from infire_jax.engine.startup import budget
from infire_jax.engine.startup.budget import GIB, MIB
from infire_jax.errors import ConfigError

IDLE = 0.05  # of a card, which a desktop or another process's CUDA context may hold
SHARE_SETTINGS = ("XLA_PYTHON_CLIENT_MEM_FRACTION", "XLA_CLIENT_MEM_FRACTION")  # JAX refuses both at once

# The numbers of this process's cards, with their locks. XLA keeps a card's memory until the process ends.
taken: dict[int, socket.socket | None] = {}


@dataclasses.dataclass(frozen=True)
class Card:
    uuid: str
    name: str
    total: int
    driver: int  # the bytes that CUDA does not see
    used: int

    @property
    def free(self) -> int:
        return self.total - self.driver - self.used

    def share(self, stage_size: int) -> float:
        """XLA's share, as a fraction of what CUDA sees: all that is free but what must stay outside it."""
        return (self.total - self.used - budget.outside_xla(stage_size)) / (self.total - self.driver)


def installed() -> list[Card]:
    """The machine's cards as nvidia-smi lists them, or none if it cannot tell their memory."""
    if "MIG-" in os.environ.get("CUDA_VISIBLE_DEVICES", ""):  # a slice of a card, whose size is not listed
        return []
    fields = "uuid,name,memory.total,memory.reserved,memory.used"
    query = ["nvidia-smi", f"--query-gpu={fields}", "--format=csv,noheader,nounits"]
    try:
        listing = subprocess.run(query, capture_output=True, text=True, check=True, timeout=30).stdout
        rows = [line.split(", ") for line in listing.splitlines()]
        return [Card(uuid, name, *(int(size) * MIB for size in sizes)) for uuid, name, *sizes in rows]
    except (OSError, ValueError, TypeError, subprocess.SubprocessError):
        return []


def visible(cards: Sequence[Card]) -> list[Card]:
    """The cards in the order of CUDA's numbers, or none if nvidia-smi cannot tell that order."""
    # CUDA puts the fastest first, where nvidia-smi goes by the bus.
    by_bus = len({card.name for card in cards}) == 1 or os.environ.get("CUDA_DEVICE_ORDER") == "PCI_BUS_ID"
    if (setting := os.environ.get("CUDA_VISIBLE_DEVICES")) is None:
        return list(cards) if by_bus else []
    found = []
    for entry in map(str.strip, setting.split(",")):
        if entry.isdecimal() and not by_bus:
            return []
        named = [
            card
            for index, card in enumerate(cards)
            if entry == str(index) or (entry.startswith("GPU-") and card.uuid.startswith(entry))
        ]
        if len(named) != 1:  # CUDA too stops at the first entry that names no card
            break
        found += named
    return found


def own_share() -> float | None:
    """The share of a card that the user has set for XLA."""
    for name in filter(os.environ.get, SHARE_SETTINGS):
        try:
            return float(os.environ[name])
        except ValueError:
            raise ConfigError(f"{name} must be a fraction such as 0.45, not {os.environ[name]!r}") from None
    return None


def is_full(card: Card, stage_size: int) -> bool:
    """Whether other processes have left too little for the user's share, or else for any model."""
    preallocates = os.environ.get("XLA_PYTHON_CLIENT_PREALLOCATE") not in ("false", "False", "0")
    if (share := own_share()) is None:
        needed = budget.reserve_of(card.total - card.used, stage_size) + GIB
    else:
        needed = GIB + preallocates * int(share * (card.total - card.driver))
    return card.used > IDLE * card.total and card.free < needed


def take(cards: Sequence[Card], numbers: Sequence[int], count: int, stage_size: int) -> list[int]:
    """Take `count` of the cards with these numbers, idle ones first, or say what is in the way."""
    got: dict[int, socket.socket | None] = {}
    obstacles = []
    with contextlib.ExitStack() as undo:
        for number in sorted(numbers, key=lambda number: cards[number].used > IDLE * cards[number].total):
            card = cards[number]
            if is_full(card, stage_size):
                obstacles.append(
                    f"card {number} ({card.name}) is full, with {card.free / GIB:.1f} GiB free"
                    f" of {card.total / GIB:.1f}"
                )
            elif own_share() is not None:  # the user shares it out
                got[number] = None
            elif held := lock(card):
                got[number] = undo.enter_context(held)
            else:
                obstacles.append(f"card {number} ({card.name}) is taken by another infire-jax process")
            if len(got) == count:
                undo.pop_all()
                taken.update(got)
                return sorted(got)
    raise ConfigError(
        f"this process needs {count} free card{'s' * (count > 1)}, but {'; '.join(obstacles)}."
        " Stop what runs there (nvidia-smi lists it), or choose other cards with --devices or"
        f" CUDA_VISIBLE_DEVICES. To share a card, start each process with {SHARE_SETTINGS[0]}=0.45"
    )


def lock(card: Card) -> socket.socket | None:
    """Lock a card unless another process has: workers that start together all find its memory free.

    The lock is a name in Linux's abstract socket namespace, on which nothing listens. It needs no file that
    all users can write, and goes with the process however that ends.
    """
    held = socket.socket(socket.AF_UNIX)
    try:
        held.bind(f"\0infire-jax/{card.uuid}")
    except OSError as error:
        if error.errno == errno.EADDRINUSE:  # any other means a sandbox without such names
            held.close()
            return None
    return held
