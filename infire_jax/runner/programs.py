"""The jitted programs of one pipeline stage. One device is a mesh of size one, not another code path.

XLA cannot partition a custom kernel, so every program runs under `shard_map` with explicit collectives.
The programs need only shapes, so they can be compiled for devices that are not there.
"""

import functools
import threading
from collections.abc import Callable
from typing import Any, Literal, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding
from jaxtyping import Array

from infire_jax.contracts.cache_spec import CacheSpec
from infire_jax.contracts.kv_transfer import Role
from infire_jax.kernels.attention.paged import Batch, PagedAttention
from infire_jax.models import Decoder
from infire_jax.runner import sampler
from infire_jax.runner.graphs import Graphs, compile_options
from infire_jax.runner.inputs import Buckets, LogitAdjustments, blank_forward, sampling_batch_of
from infire_jax.runner.layer_pages import StageCaches, array_page, pages_of
from infire_jax.runner.penalties import blank_adjustments
from infire_sharding import MESH_AXES

Name: TypeAlias = Literal[
    "prefill", "decode", "pick", "head", "adjust", "greedy", "sample", "score", "extract", "insert"
]
Duty: TypeAlias = Role | Literal["draft"]
NEEDS: dict[Duty, tuple[Name, ...]] = {
    "both": ("prefill", "decode", "pick", "head", "adjust", "greedy", "sample", "score"),
    "prefill": ("prefill", "pick", "head", "score", "extract"),
    "decode": ("decode", "adjust", "greedy", "sample", "score", "insert"),
    "draft": ("prefill", "decode", "adjust", "greedy", "sample"),
}
BY_HEAD = jax.P(None, MESH_AXES)


class Programs:
    """The programs of one stage, each compiled on first use.

    prefill, decode  (weights, pools, x, batches, tokens) -> (output, pools)
    pick             (hidden, rows) -> picked
    head             (weights, picked) -> logits
    extract          (pools, pages, tokens) -> blocks
    insert           (pools, pages, tokens, blocks) -> pools

    `x` is token ids on the first stage, where `~row` takes that row of `tokens`, and else hidden states. The
    last stage's decode gives logits. Its prefill gives hidden states, from which `pick` takes the few rows
    that matter, padded to one size. The other programs are those of sampler.py.
    """

    def __init__(
        self,
        model: Decoder,
        mesh: Mesh,
        attention: PagedAttention,
        pages: int,
        buckets: Buckets,
        graphs: Graphs = "whole",
    ) -> None:
        # Flat leaves: a call that passes a module costs more than a small model's whole step.
        leaves, self._structure = jax.tree.flatten(model)
        self._weights = [
            jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=leaf.sharding) for leaf in leaves
        ]
        self._layers, self._placements = pages_of(model, attention), buckets.groups.placements(model.layers)
        self._owners = [layer for layer, spec in enumerate(model.cache_specs) if spec.source is None]
        page = array_page(self._layers, buckets.groups)
        shape = (1 + pages, page.shape[1] * mesh.size, *page.shape[2:])  # with the null page
        pool = jax.ShapeDtypeStruct(shape, page.dtype, sharding=NamedSharding(mesh, BY_HEAD))
        self.pools = [pool] * buckets.groups.arrays(model.layers)
        self.mesh, self.replicated = mesh, NamedSharding(mesh, jax.P())
        self.on_cpu, self.graphs = mesh.devices.flat[0].platform == "cpu", graphs
        self._attention, self._buckets = attention, buckets
        self._vocab, self._hidden, self._first, self._last = (
            model.vocab,
            model.hidden,
            model.first,
            model.last,
        )
        self.mask_bytes = -(-model.vocab.size // 8)
        self._by_vocab = BY_HEAD if model.vocab.ways > 1 else jax.P()
        self._compiled: dict[tuple[Name, int], jax.stages.Compiled] = {}
        self._locks = {key: threading.Lock() for role in NEEDS for key in self.needed(role)}

    def needed(self, role: Duty) -> list[tuple[Name, int]]:
        """Every program and size that a request can need."""
        rows = self._buckets.rows
        sizes = {"prefill": self._buckets.tokens, "decode": rows, "extract": (1,), "insert": (1,)}
        sizes["pick"] = self._buckets.tokens if self._last else ()
        return [(name, size) for name in NEEDS[role] for size in sizes.get(name, rows if self._last else ())]

    def is_compiled(self, name: Name, size: int) -> bool:
        return (name, size) in self._compiled

    def compiled(self, name: Name, size: int) -> jax.stages.Compiled:
        with self._locks[name, size]:
            if not self.is_compiled(name, size):
                self._compiled[name, size] = self.lower(name, size).compile()
            return self._compiled[name, size]

    def lower(self, name: Name, size: int) -> jax.stages.Lowered:
        vocab, whole = self._vocab, jax.P()
        tokens = self._whole(jax.ShapeDtypeStruct((self._buckets.sequences,), jnp.int32))
        logits = jax.ShapeDtypeStruct(
            (size, vocab.local * vocab.ways), jnp.float32, sharding=NamedSharding(self.mesh, self._by_vocab)
        )
        match name:
            case "prefill" | "decode":
                ids, batches = blank_forward(self._buckets, size, name == "decode")
                x = self._whole(ids) if self._first else self._hidden_states(size)
                out = self._by_vocab if self._last and name == "decode" else whole
                arguments: tuple[Any, ...] = (
                    self._weights,
                    self.pools,
                    x,
                    self._whole(batches),
                    tokens if self._first else None,
                )
                return self._lower(name, self._forward, arguments, (out, BY_HEAD), donate=(1,))
            case "pick":
                return self._lower(name, self._pick, (self._hidden_states(size), tokens), whole)
            case "head":
                arguments = self._weights, self._hidden_states(self._buckets.sequences)
                return self._lower(name, functools.partial(self._head, size), arguments, self._by_vocab)
            case "adjust":
                changes = self._whole((blank_adjustments(), self.all_allowed(size)))
                return self._lower(name, self._adjust, (logits, *changes), self._by_vocab)
            case "greedy":
                return self._lower(
                    name, lambda logits: self._pad(sampler.greedy(vocab, logits)), (logits,), whole
                )
            case "sample":
                draws = self._whole(sampling_batch_of([], size))
                return self._lower(
                    name,
                    lambda *given: self._pad(sampler.sample(vocab, *given, on_cpu=self.on_cpu)),
                    (logits, draws),
                    whole,
                )
            case "score":
                return self._lower(
                    name,
                    lambda *given: sampler.score(vocab, *given, on_cpu=self.on_cpu),
                    (logits, tokens),
                    whole,
                )
            case "extract":
                given = self._whole((self._buckets.block(), np.int32(0)))
                return self._lower(name, self._extract, (self.pools, *given), whole)
            case "insert":
                given = self._whole((self._buckets.block(), np.int32(0), [block for _, block in self.blocks]))
                return self._lower(name, self._insert, (self.pools, *given), BY_HEAD, donate=(0,))

    @functools.cached_property
    def blocks(self) -> list[tuple[CacheSpec, jax.ShapeDtypeStruct]]:
        """For each layer in a KV transfer, the spec of its table and the shape of its block."""
        specs = self._buckets.groups.specs
        return [(specs[self._placements[layer].table], self._layers[layer].block) for layer in self._owners]

    def all_allowed(self, rows: int) -> np.ndarray:
        return np.full((rows, self.mask_bytes), 0xFF, np.uint8)

    def allocate_pools(self) -> list[Array]:
        pool = self.pools[0]
        local = jax.ShapeDtypeStruct(pool.sharding.shard_shape(pool.shape), pool.dtype)
        allocate = self._lower("allocate", lambda: self._attention.allocate(local), (), BY_HEAD).compile()
        return [allocate() for _ in self.pools]

    def _forward(
        self, weights: list[Array], pools: list[Array], x: Array, batches: list[Batch], tokens: Array
    ) -> Any:
        model, batch = jax.tree.unflatten(self._structure, weights), batches[0]
        if model.first:
            x = jnp.where(x < 0, tokens[jnp.maximum(~x, 0)], x)
        caches = StageCaches(self._layers, self._placements, list(pools), batches, self._attention.page_size)
        x = model(x, batch.positions, caches)
        return model.logits(x) if model.last and batch.decode else x, caches.pools

    def _pick(self, hidden: Array, rows: Array) -> Array:
        return hidden.at[rows].get(mode="fill", fill_value=0, wrap_negative_indices=False)

    def _head(self, size: int, weights: list[Array], picked: Array) -> Array:
        return jax.tree.unflatten(self._structure, weights).logits(picked[:size])

    def _adjust(self, logits: Array, changes: LogitAdjustments, allowed: Array) -> Array:
        """Apply penalties and masks, in one program since each further one lengthens the start."""
        return sampler.restrict(self._vocab, sampler.adjust(self._vocab, logits, changes), allowed)

    def _extract(self, pools: list[Array], pages: Array, tokens: Array) -> list[Array]:
        caches = StageCaches(self._layers, self._placements, list(pools))
        return [caches.extract(layer, pages, tokens) for layer in self._owners]

    def _insert(self, pools: list[Array], pages: Array, tokens: Array, blocks: list[Array]) -> list[Array]:
        caches = StageCaches(self._layers, self._placements, list(pools))
        for layer, block in zip(self._owners, blocks, strict=True):
            caches.insert(layer, pages, tokens, block)
        return caches.pools

    def _pad(self, tokens: Array) -> Array:
        """Pad tokens to one size, so that any decode program can take them."""
        return jnp.pad(tokens, (0, self._buckets.sequences - len(tokens)))

    def _hidden_states(self, tokens: int) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct((tokens, self._hidden.size), jnp.float32, sharding=self.replicated)

    def _whole(self, tree: Any) -> Any:
        return jax.tree.map(
            lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=self.replicated), tree
        )

    def _lower(
        self,
        name: str,
        function: Callable[..., Any],
        arguments: tuple[Any, ...],
        out: Any,
        donate: tuple[int, ...] = (),
    ) -> jax.stages.Lowered:
        specs = jax.tree.map(lambda leaf: leaf.sharding.spec, arguments)
        mapped = jax.shard_map(function, mesh=self.mesh, in_specs=specs, out_specs=out, check_vma=False)

        def program(*given: Any) -> Any:
            return mapped(*given)

        program.__name__ = name  # for profiles and dumps
        shardings = jax.tree.map(lambda spec: NamedSharding(self.mesh, spec), out)
        options = None if self.on_cpu else compile_options(self.graphs)
        jitted = jax.jit(program, out_shardings=shardings, donate_argnums=donate, compiler_options=options)
        with jax.enable_x64(False):  # whatever a notebook has set
            return jitted.lower(*arguments)
