"""What speculation gains: each method against none, on copy-and-edit tasks and on open-ended text.

    python scripts/bench_speculation.py HuggingFaceTB/SmolLM2-1.7B-Instruct

Three engines in one process answer each prompt once. They take turns every few tokens, since a shared
machine's speed drifts by more within one reply than the losses that are looked for. A ratio is the median
over the prompts. "whole" times the request, its prompt included, and "decode" from the first token on.
"""

import argparse
import contextlib
import json
import queue
import statistics
import sys
import time
import tomllib
from pathlib import Path
from typing import Any

import jax

from infire_jax import LLM, Result, SamplingParams
from infire_jax.frontend.prompts import read_chat

PROMPTS = tomllib.loads(Path(__file__).with_name("speculation_prompts.toml").read_text(encoding="utf-8"))
TURN = 8  # tokens


class Run:
    """One request, whose engine is held between its turns."""

    def __init__(self, llm: LLM, prompt: str, params: SamplingParams) -> None:
        self.tokens: list[int] = []
        self.whole = self.decode = 0.0  # seconds
        self.drafted = self.accepted = 0
        self.done = False
        self._llm, self._job = llm, llm._prepare(read_chat([{"role": "user", "content": prompt}]), params)
        self._before, self._first = llm.stats(), 0.0
        self._resumed: queue.SimpleQueue[None] = queue.SimpleQueue()
        self._paused: queue.SimpleQueue[float | Exception] = queue.SimpleQueue()

    def take_turn(self) -> None:
        began, first_turn = time.perf_counter(), not self.tokens
        if first_turn:
            self._llm._text_engine.start(self._job, self._take, stream=True)
        else:
            self._resumed.put(None)
        if isinstance(ended := self._paused.get(), Exception):
            raise ended
        self.whole += ended - began
        self.decode += ended - (self._first if first_turn else began)
        stats = self._llm.stats()
        self.drafted = stats.draft_tokens - self._before.draft_tokens
        self.accepted = stats.accepted_tokens - self._before.accepted_tokens

    def _take(self, delta: Result | Exception) -> None:
        # On the engine's thread. A step that was launched ahead counts towards the turn that launched it.
        if isinstance(delta, Exception):
            self._paused.put(delta)
            return
        self._first = self._first or time.perf_counter()
        self.tokens += delta.token_ids
        self.done = delta.usage is not None
        if self.done or len(self.tokens) % TURN == 0:
            jax.block_until_ready(self._llm._engine.runners["both"].stages[0].pools)
            self._paused.put(time.perf_counter())
            if not self.done:
                self._resumed.get()


def in_turns(runs: list[Run]) -> None:
    while runs := [run for run in runs if not run.done]:
        for run in runs:
            run.take_turn()
        runs = runs[1:] + runs[:1]


def summary(runs: list[Run], plain: list[Run]) -> dict[str, Any]:
    pairs = list(zip(runs, plain, strict=True))
    whole = [theirs.whole / ours.whole for ours, theirs in pairs]
    return {
        "whole": round(statistics.median(whole), 2),
        "whole_by_prompt": [round(ratio, 2) for ratio in whole],
        "decode": round(statistics.median(theirs.decode / ours.decode for ours, theirs in pairs), 2),
        "decode_tokens_per_second": round(
            statistics.median((len(each.tokens) - 1) / each.decode for each in runs), 1
        ),
        "tokens": sum(len(each.tokens) for each in runs),
        "drafted": sum(each.drafted for each in runs),
        "accepted": sum(each.accepted for each in runs),
        "same_tokens": all(ours.tokens == theirs.tokens for ours, theirs in pairs),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--draft-model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument(
        "--prompts", type=int, default=10, choices=range(1, 11), metavar="N", help="of each kind"
    )
    parser.add_argument("--max-tokens", type=int, default=128)
    parser.add_argument("--temperature", type=float, default=0)
    arguments = parser.parse_args()
    if arguments.max_tokens < 2:
        parser.error("--max-tokens must be at least 2")
    length = arguments.max_tokens
    params = SamplingParams(max_tokens=length, min_tokens=2, temperature=arguments.temperature, seed=0)
    methods: dict[str, dict[str, Any]] = {
        "none": {},
        "ngram": {"speculation": "ngram"},
        "draft": {"draft_model": arguments.draft_model},
    }
    with contextlib.ExitStack() as stack:
        sizes = {"max_num_seqs": 1, "max_model_len": max(512, 384 + length)}
        llms = {
            name: stack.enter_context(LLM(arguments.model, **sizes, **own)) for name, own in methods.items()
        }
        for llm in llms.values():
            llm.warm_up()
            llm.generate("Hello", SamplingParams(max_tokens=2))
        for kind, prompts in PROMPTS.items():
            runs: dict[str, list[Run]] = {name: [] for name in llms}
            for turn, prompt in enumerate(prompts[: arguments.prompts]):
                for name, llm in llms.items():
                    runs[name].append(Run(llm, prompt, params))
                latest, first = [own[-1] for own in runs.values()], turn % len(runs)
                in_turns(latest[first:] + latest[:first])
                print(f"{kind}: {turn + 1} of {arguments.prompts}", file=sys.stderr)
            for name, own in runs.items():
                print(json.dumps({"prompts": kind, "method": name, **summary(own, runs["none"])}), flush=True)


if __name__ == "__main__":
    main()
