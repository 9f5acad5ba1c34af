"""`infire tune`: choose the matmul kernels for a model on this machine, by measurement."""

from __future__ import annotations

import argparse
import json
from typing import TYPE_CHECKING, Any

from infire_jax.columns import format_table
from infire_jax.engine.config import EngineConfig
from infire_serve.engine_flags import add_engine_flags, engine_options

if TYPE_CHECKING:
    from infire_jax.tuning.tuner import Tuning


def register(subparsers: Any) -> None:
    summary = "time the matmul kernels on a model's shapes, and keep the fastest for later runs"
    parser = subparsers.add_parser("tune", help=summary, description=summary)
    parser.add_argument(
        "--batches", type=int, nargs="+", default=(), metavar="N", help="tune only these (default: all)"
    )
    parser.add_argument("--json", action="store_true", help="print JSON, not tables")
    add_engine_flags(parser)
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> None:
    config = EngineConfig(**engine_options(arguments))
    from infire_jax.tuning.tuner import tune

    report = _report(tune(config, arguments.batches))
    if arguments.json:
        print(json.dumps(report, indent=2))
        return
    for rows in filter(None, (report["matmuls"], report["end_to_end"])):
        print(format_table([list(rows[0]), *(list(row.values()) for row in rows)]), end="\n\n")
    kept, subject = (
        sum(row["kept"] for row in report["matmuls"]),
        f"{report['kernels']} on {report['device']}",
    )
    if kept:
        print(f"Kept {kept} of {len(report['matmuls'])} choices for {subject} in {report['path']}")
    else:
        print(f"Nothing beat the defaults end to end for {subject}")


def _report(tuning: Tuning) -> dict[str, Any]:
    matmuls = [
        {
            "matrix": "x".join(map(str, finding.shape)),
            "batch": finding.batch,
            "default_us": round(finding.default_seconds * 1e6, 1),
            "best_us": round(finding.best_seconds * 1e6, 1),
            "kept": finding in tuning.kept,
            "best": str(finding.best) if finding.improves else "default",
        }
        for finding in tuning.findings
    ]
    trials = [
        {
            "phase": trial.workload.phase,
            "batch": trial.workload.batch,
            "default_tokens_per_s": [round(speed, 1) for speed in trial.default],
            "tuned_tokens_per_s": [round(speed, 1) for speed in trial.tuned],
        }
        for trial in tuning.trials
    ]
    about = {"device": tuning.device, "kernels": tuning.kernels, "path": str(tuning.path)}
    return about | {"matmuls": matmuls, "end_to_end": trials}
