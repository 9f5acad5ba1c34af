"""Runs workloads on one model, and gives the report of `infire bench`."""

import dataclasses
import functools
import logging
from collections.abc import Mapping, Sequence
from typing import Any

from infire_jax.bench import load, rounds
from infire_jax.bench.prose import Prose
from infire_jax.bench.streams import stream_all
from infire_jax.bench.subjects import Local, Remote
from infire_jax.bench.workloads import Reply, Workload, duration
from infire_jax.errors import ConfigError

logger = logging.getLogger("infire_jax")


@dataclasses.dataclass(frozen=True)
class Findings:
    report: dict[str, Any]
    loads: list[list[Reply]]  # for each entry of the report's "load"


def measure(
    model: Local | Remote, workloads: Mapping[str, Workload], count: int, rates: Sequence[float]
) -> Findings:
    """Run the workloads: "load" once at each of the `rates`, and the others for `count` rounds."""
    about = model.about()
    for name, workload in workloads.items():
        if workload.prompt_tokens + workload.new_tokens > about.max_model_len:
            raise ConfigError(
                f"the workload {name} has prompts of {workload.prompt_tokens} tokens and replies of"
                f" {workload.new_tokens}, but max_model_len is {about.max_model_len}"
            )
    if isinstance(model, Local) and any(workload.requests > 1 for workload in workloads.values()):
        model.warm_up()  # no round of warming up is sure to meet every size of step
    prose, run = Prose(model.encode), functools.partial(stream_all, model)
    report, loads = {**dataclasses.asdict(about), "workloads": [], "load": []}, []
    for name, workload in workloads.items():
        prompts, new = workload.prompts(prose), workload.new_tokens
        sizes = {"requests": workload.requests, "prompt_tokens": workload.prompt_tokens, "new_tokens": new}
        if name != "load":
            replies = rounds.alternate(name, {name: run}, prompts, new, count)[name]
            speed = rounds.spread([workload.speed(each) for each in replies])
            report["workloads"].append({"name": name, **sizes, "tokens_per_second": speed})
            continue
        for rate in rates or [float(f"{1 / duration(run(next(prompts)[:1], new)):.2g}")]:
            logger.info("load: %d requests over %.0f s", workload.requests, workload.requests / rate)
            loads.append(run(next(prompts), new, load.arrivals(workload.requests, rate)))
            report["load"].append({"requests_per_second": rate, **sizes, **load.summary(loads[-1])})
    return Findings(report, loads)
