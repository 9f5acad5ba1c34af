"""The checks that every family must pass, on a tiny random checkpoint that transformers builds.

    checkpoint = Family(config).write(folder, "float32")
    run = checkpoint.assert_matches(tensor_parallel_size=2)
    checkpoint.assert_differs(run, {"sliding_window": 512})

In BF16 a rounding now and then sends a token to another expert, on either side, and a few such tokens are
most of a tiny model's error. So the arithmetic is checked in float32, and BF16 by the median.
"""

import copy
import dataclasses
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np
from flax import nnx
from safetensors.numpy import load_file

from infire_jax import LLM, SamplingParams, load_model
from infire_jax.lora.adapter import Adapter, Factors
from infire_jax.lora.peft import write_adapter
from infire_jax.models import Decoder, read_config
from infire_jax.models.projections import projections
from infire_sharding import Partition
from tests.checkpoints import DTYPES, EOS_ID, write_files
from tests.reference import BOUND, logprobs_of, random_prompts

EXACT = 5e-5  # the mean error of float32
SCORED = SamplingParams(max_tokens=40, temperature=1, seed=0, ignore_eos=True, logprobs=0, prompt_logprobs=0)
TINY = {
    "hidden_size": 128,
    "vocab_size": 320,
    "max_position_embeddings": 512,
    "eos_token_id": EOS_ID,
    "pad_token_id": None,
}
Tensors = dict[str, np.ndarray]


@dataclasses.dataclass(frozen=True)
class Family:
    config: dict[str, Any]  # of the language model, beyond `TINY`
    wrapper: dict[str, Any] | None = None  # the rest of config.json, if it is published within a larger model
    adjust: Callable[[str, np.ndarray], np.ndarray] = lambda name, value: value  # each random tensor
    quantization: dict[str, Any] | None = None
    quantise: Callable[[Tensors], tuple[Tensors, Tensors]] = lambda tensors: (tensors, tensors)  # and values

    def write(self, folder: Path, dtype: str = "float32") -> "Checkpoint":
        config = TINY | {"dtype": dtype} | self.config
        tensors = {
            name: np.ascontiguousarray(self.adjust(name, value), DTYPES[dtype])
            for name, value in random_tensors(config, folder / "built").items()
        }
        published, plain = self.quantise(tensors)
        reference = write_files(folder / "reference", config, plain, shards=1)
        if self.wrapper:
            config = self.wrapper | {"text_config": config}
            published = {within_wrapper(name): value for name, value in published.items()}
        if self.quantization:
            config = config | {"quantization_config": self.quantization}
        return Checkpoint(write_files(folder / "published", config, published, shards=2), reference, dtype)


def within_wrapper(name: str) -> str:
    return f"model.language_model.{name.removeprefix('model.')}" if name.startswith("model.") else name


def random_tensors(config: dict[str, Any], folder: Path) -> Tensors:
    """The tensors that transformers saves, with gains as in tests/checkpoints.py. None is left constant."""
    import torch
    import transformers

    theirs = transformers.AutoConfig.for_model(**copy.deepcopy(config))
    transformers.AutoModelForCausalLM.from_config(theirs, dtype=torch.float32).save_pretrained(folder)
    random, tensors = np.random.default_rng(0), {}
    for name, value in sorted(load_file(folder / "model.safetensors").items()):
        name = name.replace("model.language_model.", "model.")
        if value.ndim > 1 and not name.endswith("bias"):
            gain = 2 if name.endswith(("embed_tokens.weight", "lm_head.weight")) else 1
            tensors[name] = random.normal(0, gain / value.shape[-1] ** 0.5, value.shape)
        else:
            tensors[name] = float((value == 1).all()) + random.uniform(-0.5, 0.5, value.shape)
    return tensors


@dataclasses.dataclass(frozen=True)
class Run:
    """A prompt and its reply, and the log-probability of each token but the first."""

    ids: tuple[int, ...]
    scores: np.ndarray
    prompt: int

    @classmethod
    def of(cls, llm: LLM, prompt: list[int]) -> "Run":
        (result,) = llm.generate([prompt], SCORED)
        return cls(
            (*prompt, *result.token_ids), np.array(result.prompt_logprobs[1:] + result.logprobs), len(prompt)
        )


@dataclasses.dataclass(frozen=True)
class Checkpoint:
    published: Path
    reference: Path  # the same language model alone and unquantised, for transformers
    dtype: str
    adapter: Adapter | None = None

    def with_lora(self) -> "Checkpoint":
        """With a random update of every projection. Its reference has them added to the matrices."""
        config, random = json.loads((self.published / "config.json").read_text()), np.random.default_rng(0)
        factors = {}
        for name, each in projections(Decoder(read_config(config), Partition())).items():
            rows, columns = each.shape
            a, b = random.normal(0, columns**-0.5, (2, columns)), random.normal(0, 0.4, (rows, 2))
            factors[name] = Factors(a.astype(np.float32), b.astype(np.float32), 0.5)
        write_adapter(self.published.with_name("adapter"), adapter := Adapter(factors, None), list(factors))
        return dataclasses.replace(self, adapter=adapter)

    def theirs(self, dtype: str = "float32", **settings: Any) -> Any:
        """A new copy of transformers' model, with other `settings` if any."""
        import torch
        import transformers

        values = json.loads((self.reference / "config.json").read_text()) | settings
        model = transformers.AutoModelForCausalLM.from_pretrained(
            self.reference,
            config=transformers.AutoConfig.for_model(**values),
            dtype=getattr(torch, dtype),
            attn_implementation="eager",
            experts_implementation="eager",
        )
        for name, each in self.adapter.factors.items() if self.adapter else ():
            model.get_submodule(name).weight.data += torch.tensor(each.scale * each.b @ each.a)
        return model

    def assert_matches(self, length: int = 70, **options: Any) -> Run:
        """An engine with these `options` prefills in chunks of 16 and decodes as transformers does."""
        (prompt,) = random_prompts(length)
        sizes = {"max_num_seqs": 1, "max_num_batched_tokens": 16}
        with LLM(self.published, **self._lora | sizes | options) as llm:
            run = Run.of(llm, prompt)
        self.assert_close(run)
        return run

    def assert_load_model_matches(
        self, length: int = 60, differentiate: bool = False, **options: Any
    ) -> None:
        """So does `load_model`. If asked, a gradient must reach every factor of the adapter."""
        (ids,), model = random_prompts(length), load_model(self.published, **self._lora | options)

        def loss(model: Any) -> tuple[jax.Array, jax.Array]:
            scores = jax.nn.log_softmax(model(np.array(ids)).logits)[np.arange(length - 1), np.array(ids[1:])]
            return -scores.mean(), scores

        if differentiate:
            gradients, scores = nnx.grad(loss, argnums=nnx.DiffState(0, nnx.LoRAParam), has_aux=True)(model)
            sizes = [float(np.abs(each).max()) for each in jax.tree.leaves(gradients)]
            assert len(sizes) == 2 * len(self.adapter.factors) and all(0 < size < np.inf for size in sizes)
        else:
            scores = loss(model)[1]
        self.assert_close(Run(tuple(ids), np.asarray(scores), length // 2))

    def assert_differs(self, run: Run, change: dict[str, Any] | Callable[[Any], object]) -> None:
        """The comparison fails if transformers lacks a quirk: by other settings, or a change to its model."""
        model = self.theirs(**change if isinstance(change, dict) else {})
        if callable(change):
            change(model)
        assert np.abs(run.scores - logprobs_of(model, run.ids)).mean() > 20 * EXACT

    def assert_repeatable(self, **options: Any) -> Run:
        """A token has the bits of a plain prefill in a batch, preempted, after a prefix hit and with drafts.

        The test needs the marker `optimized`, so one engine does it all, and gives a run for `assert_close`.
        """
        *prompts, scored = random_prompts(5, 50, 37, 45, 50)
        # Replies of two tokens repeat themselves, so some drafts are right and some are wrong.
        params = SamplingParams(
            max_tokens=40, ignore_eos=True, temperature=4, seed=7, logprobs=20, logit_bias={5: 90, 9: 90}
        )
        sizes = {"max_num_seqs": 2, "max_num_batched_tokens": 16, "max_model_len": 96, "kv_cache_tokens": 96}
        with LLM(self.published, speculation="ngram", speculate="always", **sizes | options) as llm:
            together = llm.generate(prompts, params)
            llm.generate([prompts[1]], dataclasses.replace(params, max_tokens=1))
            (alone,) = llm.generate([prompts[1]], params)
            assert alone.usage.cached_tokens > 0 and alone.token_ids == together[1].token_ids
            stats = llm.stats()
            assert stats.preemptions > 0 and 0 < stats.accepted_tokens < stats.draft_tokens
            for prompt, result in zip([*prompts, prompts[1]], [*together, alone], strict=True):
                (plain,) = llm.generate(
                    [prompt + result.token_ids], SamplingParams(max_tokens=0, prompt_logprobs=20)
                )
                assert plain.usage.cached_tokens == 0
                assert plain.prompt_logprobs[len(prompt) :] == result.logprobs
                assert plain.prompt_top_logprobs[len(prompt) :] == result.top_logprobs
            return Run.of(llm, scored)

    def assert_close(self, run: Run) -> None:
        exact = logprobs_of(self.theirs(), run.ids)
        ours = np.split(np.abs(run.scores - exact), [run.prompt])
        if self.dtype == "float32":
            print(f"mean errors {ours[0].mean():.1e} and {ours[1].mean():.1e}")
            assert max(errors.mean() for errors in ours) < EXACT
            return
        theirs = np.split(np.abs(logprobs_of(self.theirs(self.dtype), run.ids) - exact), [run.prompt])
        for our_errors, their_errors in zip(ours, theirs, strict=True):
            print(f"median error {np.median(our_errors):.4f}; transformers' {np.median(their_errors):.4f}")
            assert np.median(our_errors) <= BOUND * np.median(their_errors)

    @property
    def _lora(self) -> dict[str, Path]:
        return {"lora": self.published.with_name("adapter")} if self.adapter else {}


def setting(kind: str, **changes: Any) -> Callable[[Any], None]:
    """A change to transformers' model: new attributes for the modules whose names end in `kind`."""

    def change(model: Any) -> None:
        modules = [module for name, module in model.named_modules() if name.endswith(kind)]
        assert modules and all(hasattr(modules[0], name) for name in changes)
        for module in modules:
            vars(module).update(changes)

    return change


def filling(kind: str, value: float) -> Callable[[Any], None]:
    """A change to transformers' model: one value throughout the tensors whose names end in `kind`."""

    def change(model: Any) -> None:
        tensors = [tensor for name, tensor in model.state_dict().items() if name.endswith(kind)]
        assert tensors
        for tensor in tensors:
            tensor.fill_(value)

    return change
