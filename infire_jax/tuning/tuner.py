"""The whole of `infire tune`: time every candidate, confirm the winners in an engine, and store them."""

import contextlib
import dataclasses
import logging
import statistics
from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path

import jax

from infire_jax.distributed.group import Hosts
from infire_jax.engine.config import EngineConfig
from infire_jax.engine.engine import Engine
from infire_jax.engine.startup import revisions
from infire_jax.engine.startup.weights import step_sizes
from infire_jax.errors import ConfigError
from infire_jax.kernels import tuning_file
from infire_jax.kernels.checks import KernelFault
from infire_jax.kernels.workload import MatmulShape, recording
from infire_jax.progress import progress
from infire_jax.tuning.search import Finding, search
from infire_jax.tuning.throughput import Workload
from infire_jax.tuning.timing import Bench
from unweight.backend import Backend

logger = logging.getLogger("infire_jax")

LEAST_CONFIRMED_GAIN = 1.01
# Weights name their back end, so each engine loads its own. They alternate, to cancel a drift in speed.
LOADS, RUNS_A_LOAD = 2, 3


@dataclasses.dataclass(frozen=True)
class Trial:
    """Tokens a second, end to end, in each engine that was loaded."""

    workload: Workload
    default: Sequence[float]
    tuned: Sequence[float]

    @property
    def least_gain(self) -> float:
        """The worst tuned speed over the best default one, since two loads of equal kernels differ too."""
        return min(self.tuned) / max(self.default)


@dataclasses.dataclass(frozen=True)
class Tuning:
    device: str
    kernels: str
    path: Path
    findings: list[Finding]
    trials: list[Trial]
    kept: list[Finding]


def tune(config: EngineConfig, batches: Collection[int] = (), matmul: Backend | None = None) -> Tuning:
    """Tunes the buckets that serve `batches`, by default all. `matmul` is as for `Engine`."""
    if config.speculation:
        raise ConfigError("tune without speculation, and a draft model by itself as --model; both then apply")
    config = revisions.pinned(config, Hosts())  # several engines follow
    with recording() as recorded, contextlib.closing(Engine(config, matmul)) as engine:
        info = engine.info
    config = dataclasses.replace(  # the device's defaults, which decide the steps to confirm
        config, max_num_seqs=info.max_num_seqs, max_num_batched_tokens=info.max_num_batched_tokens
    )
    matmuls = list(dict.fromkeys(each for workload in recorded for each in workload.matmuls))
    if not matmuls or info.kernels != recorded[0].backend.name:
        raise ConfigError(
            f"nothing to tune: with {info.kernels} kernels and {info.weights} weights, XLA does every matmul"
        )
    backend, device = recorded[0].backend, recorded[0].device
    largest = max(each.batches[-1] for each in matmuls)
    if outside := [batch for batch in batches if not 1 <= batch <= largest]:
        raise ConfigError(f"this engine runs batches of 1 to {largest} tokens, not {outside[0]}")
    if info.max_model_len < 3:
        raise ConfigError("max_model_len must be at least 3, to time a step of decode")
    path = tuning_file.path_for(backend, device, config.weights)
    tuning_file.update(path, {})  # fails now, rather than after the measurements

    findings = search_all(backend, device, matmuls, {backend.bucket(batch) for batch in batches})
    trials = confirm(config, backend, findings)
    kept = confirmed(backend, findings, trials)
    tuning_file.update(
        path, {(each.shape, each.batch): each.best if each in kept else None for each in findings}
    )
    return Tuning(tuning_file.device_kind(device), backend.name, path, findings, trials, kept)


def search_all(
    backend: Backend, device: jax.Device, matmuls: Sequence[MatmulShape], buckets: Collection[int]
) -> list[Finding]:
    """The best choice in each bucket, timed at the largest of its batches that the engine runs."""
    largest = {matmul: {backend.bucket(tokens): tokens for tokens in matmul.batches} for matmul in matmuls}
    jobs = {
        matmul: [tokens for bucket, tokens in sizes.items() if bucket in buckets or not buckets]
        for matmul, sizes in largest.items()
    }
    findings = []
    with progress("timing", sum(map(len, jobs.values())), "matmul") as bar:
        for matmul in filter(jobs.get, matmuls):
            bench = Bench(backend, matmul, device)
            for tokens in jobs[matmul]:
                findings.append(search(bench, backend, matmul, tokens, device))
                bar.update()
    return findings


def confirm(config: EngineConfig, backend: Backend, findings: Sequence[Finding]) -> list[Trial]:
    """Runs the engine with and without the winners, at each size of step that has one."""
    improved = {finding.batch for finding in findings if finding.improves}
    steps = [Workload("decode", batch) for batch in step_sizes(config).rows]
    steps += [Workload("prefill", batch) for batch in step_sizes(config).tokens]
    if not (workloads := [step for step in steps if backend.bucket(step.batch) in improved]):
        return []
    # The defaults are spelt out too, or the engine would take what an earlier run has stored.
    default, tuned = backend, backend
    for finding in findings:
        default = default.with_choice(finding.shape, finding.batch, finding.default)
        tuned = tuned.with_choice(finding.shape, finding.batch, finding.best)
    speeds: Mapping[Backend, dict[Workload, list[float]]] = {default: {}, tuned: {}}
    for number, contender in enumerate([default, tuned] * LOADS, 1):
        logger.info("confirming end to end: engine %d of %d", number, 2 * LOADS)
        with contextlib.closing(Engine(config, contender)) as engine:
            if engine.info.kernels != backend.name:
                raise KernelFault("the tuned kernels failed the start-up check, so nothing was stored")
            for workload in workloads:
                runs = [workload.tokens_per_second(engine) for _ in range(1 + RUNS_A_LOAD)]
                speeds[contender].setdefault(workload, []).append(statistics.median(runs[1:]))
    return [Trial(workload, speeds[default][workload], speeds[tuned][workload]) for workload in workloads]


def confirmed(backend: Backend, findings: Iterable[Finding], trials: Iterable[Trial]) -> list[Finding]:
    """The winners of those buckets whose steps became faster, on the whole."""
    gains: dict[int, list[float]] = {}
    for trial in trials:
        gains.setdefault(backend.bucket(trial.workload.batch), []).append(trial.least_gain)
    return [
        finding
        for finding in findings
        if finding.improves and statistics.geometric_mean(gains[finding.batch]) >= LEAST_CONFIRMED_GAIN
    ]
