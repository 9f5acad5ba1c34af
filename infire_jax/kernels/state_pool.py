"""Where a recurrent layer's kernel finds each sequence's state in the pool, and plain JAX to move it.

The kernel sees the pool as rows of `ROW_BYTES`, in whatever dtype attention keeps it. A state has parts, and
each head of a part is a run of whole rows. The engine only ever copies such a run whole, so the order of the
bits within it is the kernel's own affair.
"""

import dataclasses

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float32, Int, Shaped

from infire_jax.contracts.cache_spec import ROW_BYTES, rows_of


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class StateBatch:
    """The runs of tokens in one step, and the first row of each head of their states.

    A sequence reads its state at `sources`, runs over all of its tokens, and stores at `targets` the state
    that it had after the first `kept` of them. Its target is either its source or lies apart from it, and no
    other sequence of the step reads or writes it. So sequences may run in any order.

    Used sequences come first. The others have no tokens, and their rows lie in the null page, which may hold
    anything and takes any write. The outputs of padding tokens must be finite.
    """

    starts: Int[Array, " seqs+1"]  # sequence s has the tokens starts[s] to starts[s + 1]
    kept: Int[Array, " seqs"]  # at least 1 where there are tokens, and all of them outside decode
    fresh: Bool[Array, " seqs"]  # it starts from zeros, and its source may hold NaNs
    sources: tuple[Int[Array, "seqs heads"], ...]  # for each part
    targets: tuple[Int[Array, "seqs heads"], ...]
    decode: bool = dataclasses.field(metadata={"static": True})  # runs are short: a token and its drafts
    single: bool = dataclasses.field(metadata={"static": True})  # token i is the only one of sequence i


def read_heads(
    pool: Shaped[Array, "rows lanes"], firsts: Int[Array, "*heads"], size: int
) -> Float32[Array, "*heads size"]:
    """The heads that begin at the rows `firsts`, each as `size` numbers in order."""
    rows = pool[firsts[..., None] + jnp.arange(rows_of(size))]
    return rows.reshape(*firsts.shape, -1).view(jnp.float32)[..., :size]


def write_heads(
    pool: Shaped[Array, "rows lanes"], firsts: Int[Array, "*heads"], heads: Float32[Array, "*heads size"]
) -> Shaped[Array, "rows lanes"]:
    count = rows_of(heads.shape[-1])
    whole = jnp.pad(heads, [(0, 0)] * firsts.ndim + [(0, count * ROW_BYTES // 4 - heads.shape[-1])])
    rows = whole.view(pool.dtype).reshape(*firsts.shape, count, -1)
    return pool.at[firsts[..., None] + jnp.arange(count)].set(rows)
