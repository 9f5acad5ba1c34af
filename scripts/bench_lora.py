"""What LoRA costs: a training step beside PEFT's, and decoding with an adapter beside without.

It needs the packages of requirements/reference.txt. The contestants take turns in one process, and a
ratio is the median of the rounds' own ratios.
"""

import argparse
import statistics
import tempfile
import time
from collections.abc import Callable
from typing import Any

import numpy as np

from infire_jax import LLM, SamplingParams, load_model
from infire_jax.engine.startup.compile_cache import use_compile_cache
from infire_jax.training.examples import Example
from infire_jax.training.objective import Objective

ROWS, LENGTH, NEW_TOKENS = 2, 128, 32


def compare(title: str, tokens: int, rounds: int, contestants: dict[str, Callable[[], object]]) -> None:
    speeds: dict[str, list[float]] = {name: [] for name in contestants}
    for _ in range(rounds + 1):
        for name, run in contestants.items():
            start = time.perf_counter()
            run()
            speeds[name].append(tokens / (time.perf_counter() - start))
    first, *_ = speeds
    print(title)
    for name, each in speeds.items():  # the first round compiles
        ratios = np.divide(speeds[first], each)[1:]
        versus = (
            f"; the first is {np.median(ratios):.2f} times that ({ratios.min():.2f} to {ratios.max():.2f})"
        )
        print(f"  {name}: {statistics.median(each[1:]):.1f} tokens/s{versus * (name != first)}", flush=True)


def peft_step(model: str, adapter: str, ids: np.ndarray, dtype: str) -> Callable[[], object]:
    import peft  # type: ignore
    import torch  # type: ignore
    import transformers  # type: ignore

    base: Any = transformers.AutoModelForCausalLM.from_pretrained(model, dtype=getattr(torch, dtype))
    adapted, given = (
        peft.PeftModel.from_pretrained(base, adapter, is_trainable=True).train(),
        torch.tensor(ids),
    )
    return lambda: adapted(given, labels=given, use_cache=False).loss.backward()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    use_compile_cache()
    model = load_model(options.model).with_lora()
    objective, ids = Objective(model), np.random.default_rng(0).integers(0, 256, (ROWS, LENGTH))
    rows = [(Example(tuple(row), tuple(range(1, LENGTH))),) for row in ids.tolist()]
    with tempfile.TemporaryDirectory() as adapter:
        trained = np.random.default_rng(0).normal(0, 0.01, objective.start.shape).astype(np.float32)
        objective.model(trained).save_lora(adapter)
        steps = {
            "infire-jax": lambda: objective.loss_and_gradient(trained, rows),
            "PEFT in float32": peft_step(options.model, adapter, ids, "float32"),
            "PEFT in BF16": peft_step(options.model, adapter, ids, "bfloat16"),
        }
        compare(f"Loss and gradient of {ROWS} rows of {LENGTH} tokens", ids.size, options.rounds, steps)
        params = SamplingParams(max_tokens=NEW_TOKENS, temperature=0, ignore_eos=True)
        with LLM(options.model, lora=adapter) as adapted, LLM(options.model) as plain:
            engines: dict[str, Callable[[], object]] = {
                "with the adapter": lambda: adapted.generate("Once", params),
                "without": lambda: plain.generate("Once", params),
            }
            compare("Decoding one request", NEW_TOKENS, options.rounds, engines)


if __name__ == "__main__":
    main()
