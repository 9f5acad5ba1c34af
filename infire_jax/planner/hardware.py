"""The cards that a plan is for."""

import dataclasses
import re

from infire_jax.errors import ConfigError

MIB = 2**20
CARDS = {"H100": 81_559 * MIB, "H200": 143_771 * MIB, "L40S": 46_068 * MIB}  # as nvidia-smi reports them
BEFORE_HOPPER = ("L40S",)  # these have no kernels
CARDS_A_HOST = 8  # a stage stays within them, since its devices talk twice in every layer
MOST_CARDS = 512


@dataclasses.dataclass(frozen=True)
class Hardware:
    count: int
    card: str
    card_bytes: int

    def __str__(self) -> str:
        return f"{self.count}x{self.card}"

    @property
    def hopper(self) -> bool:
        """Whether the cards run the Hopper kernels. One that is given by its size is taken to."""
        return self.card not in BEFORE_HOPPER

    @property
    def compiled_as(self) -> str:
        """The card that `--compile` compiles for, with this one's memory."""
        return self.card if self.hopper else "H100"

    @classmethod
    def parse(cls, text: str) -> "Hardware":
        match = re.fullmatch(
            r"(?:(\d{1,9})[X*\u00d7])?(?:([A-Z]\w*)|(\d{1,4}(?:\.\d+)?)GIB)", "".join(text.upper().split())
        )
        if not match or (match[2] and match[2] not in CARDS):
            raise ConfigError(
                f"the hardware {text!r} is unknown; give a number and one of the cards {', '.join(CARDS)},"
                " as in 2xH200, or the size of another card, as in 4x48GiB"
            )
        count, name, size = int(match[1] or 1), match[2], match[3]
        if not 1 <= count <= MOST_CARDS:
            raise ConfigError(f"the hardware must have 1 to {MOST_CARDS} cards, not {count}")
        return cls(count, name, CARDS[name]) if name else cls(count, f"{size}GiB", int(float(size) * 2**30))
