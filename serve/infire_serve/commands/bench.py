"""`infire bench`: measure a model's speed, in this process or behind a server."""

from __future__ import annotations

import argparse
import json
import math
from pathlib import Path
from typing import TYPE_CHECKING, Any

from infire_jax.columns import format_table
from infire_jax.errors import ConfigError
from infire_serve.client_flags import add_client_flags, credentials_of
from infire_serve.engine_flags import add_engine_flags, engine_options, flag

if TYPE_CHECKING:
    from infire_jax.bench.subjects import Local, Remote

WORKLOADS = ("decode", "context", "prefill", "batch", "load")
COUNTS = {  # the default, the least, and the meaning
    "rounds": (3, 1, "timed runs of each workload but load"),
    "max_tokens": (32, 2, "new tokens for each request"),
    "prompt_tokens": (512, 1, "tokens in the prompt of prefill"),
    "context": (4000, 1, "tokens before the reply of context"),
    "requests": (16, 1, "requests at once in batch"),
    "load_requests": (32, 1, "requests that arrive in load"),
    "load_prompt_tokens": (128, 1, "tokens in each prompt of load"),
}


def register(subparsers: Any) -> None:
    summary = "measure decode, prefill, batched throughput, and latency under load"
    parser = subparsers.add_parser("bench", help=summary, description=summary)
    parser.add_argument(
        "--workloads",
        nargs="+",
        choices=WORKLOADS,
        default=[name for name in WORKLOADS if name != "context"],
        metavar="NAME",
        help=f"any of {', '.join(WORKLOADS)} (default: all but context)",
    )
    for name, (default, _, meaning) in COUNTS.items():
        parser.add_argument(
            flag(name), type=int, default=default, metavar="N", help=f"{meaning} (default: {default})"
        )
    parser.add_argument(
        "--rate",
        type=float,
        nargs="+",
        default=(),
        metavar="R",
        help="requests a second in load, which runs once for each (default: as many as one caller gets done)",
    )
    parser.add_argument("--json", action="store_true", help="print JSON, not tables")
    parser.add_argument("--plot", type=Path, metavar="FILE", help="draw the results into a PNG, SVG or PDF")
    parser.add_argument("--server", metavar="HOST:PORT", help="measure a running service, and load nothing")
    add_client_flags(parser)
    add_engine_flags(parser)
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> None:
    _check(arguments)
    from infire_jax.bench import suite, workloads

    if arguments.plot:
        from infire_jax.bench import plot

        plot.check_path(arguments.plot)
    new = arguments.max_tokens
    every = workloads.standard(new, arguments.prompt_tokens, arguments.context, arguments.requests)
    every["load"] = workloads.Workload(arguments.load_requests, arguments.load_prompt_tokens, new)
    chosen = {name: every[name] for name in arguments.workloads}
    with _open(arguments) as model:
        findings = suite.measure(model, chosen, arguments.rounds, arguments.rate)
    print(json.dumps(findings.report, indent=2) if arguments.json else _tables(findings.report))
    if arguments.plot:
        plot.draw(findings, arguments.plot)


def _check(arguments: argparse.Namespace) -> None:
    for name, (_, least, _) in COUNTS.items():
        if (value := getattr(arguments, name)) < least:
            raise ConfigError(f"{flag(name)} must be at least {least}, not {value}")
    for rate in arguments.rate:
        if not 0.001 <= rate < math.inf:
            raise ConfigError(f"--rate must be a finite number of at least 0.001, not {rate:g}")
    if arguments.rate and "load" not in arguments.workloads:
        raise ConfigError("--rate has no effect without the workload load")


def _open(arguments: argparse.Namespace) -> Local | Remote:
    from infire_jax.bench.subjects import Local, Remote

    options, credentials = engine_options(arguments), credentials_of(arguments)
    if arguments.server is None:
        return Local(**options)
    if options:
        raise ConfigError(
            f"{flag(next(iter(options)))} has no effect with --server; give it to `infire serve`"
        )
    return Remote(arguments.server, api_key=credentials.api_key, tls=credentials.tls)


def _tables(report: dict[str, Any]) -> str:
    def sizes(row: dict[str, Any]) -> list[int]:
        return [row["requests"], row["prompt_tokens"], row["new_tokens"]]

    def figures(row: dict[str, float], *keys: str) -> list[str]:
        return [f"{row[key]:.1f}" for key in keys]

    common = ["requests", "prompt", "new", "tokens/s"]
    speeds = [["workload", *common, "least", "most"]] + [
        [row["name"], *sizes(row), *figures(row["tokens_per_second"], "median", "least", "most")]
        for row in report["workloads"]
    ]
    loads = [["load", *common, "first token p50", "p99", "between tokens p50", "p99"]] + [
        [
            f"{row['requests_per_second']:g}/s",
            *sizes(row),
            *figures(row, "tokens_per_second"),
            *(f"{ms:.1f} ms" for key in ("first_token_ms", "between_tokens_ms") for ms in row[key].values()),
        ]
        for row in report["load"]
    ]
    title = f"{report['model']}: {report['weights']} weights, {report['kernels']} kernels"
    return "\n\n".join([title, *(format_table(rows) for rows in (speeds, loads) if len(rows) > 1)])
