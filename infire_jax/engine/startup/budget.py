"""How a card's memory is divided. The engine and `infire plan` both go by this."""

from infire_jax.contracts.kv_transfer import BLOCK_TOKENS, Role
from infire_jax.kv_transfer.receiver import STAGED_BLOCKS
from infire_jax.kv_transfer.sender import BLOCKS_AHEAD_IN_ALL
from infire_jax.scheduler.cache_groups import CacheGroups

GIB = 2**30
OUTSIDE_XLA = 2 * GIB  # for the driver, the CUDA context and NCCL
RESERVED_FRACTION = 0.08  # of a card, for that and the programs' temporaries
LEAST_RESERVE = OUTSIDE_XLA + GIB


def reserve_of(card: int) -> int:
    return max(round(RESERVED_FRACTION * card), LEAST_RESERVE)


def staged_pages(role: Role, sequences: int, groups: CacheGroups) -> int:
    """The pages that a KV transfer stages beside the pool. They lie whole on each device of a stage."""
    blocks = {"both": 0, "prefill": BLOCKS_AHEAD_IN_ALL + sequences, "decode": STAGED_BLOCKS}[role]
    return blocks * BLOCK_TOKENS // groups.page_size * len(groups.specs)


def pages_in(room: float, page_bytes: int) -> int:
    """The pages that fit in `room`, besides the null page."""
    return int(room // page_bytes) - 1
