"""The picture of a benchmark: a bar for each speed, and the distributions of a load's waiting times."""

from pathlib import Path
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from infire_jax.bench import load
from infire_jax.bench.suite import Findings
from infire_jax.errors import ConfigError

WAITS = {"first_token_ms": "Time to first token", "between_tokens_ms": "Time between tokens"}
FORMATS = ("png", "svg", "pdf")


def check_path(path: Path) -> None:
    """Refuse a bad path before the measurement, which a mistake here would waste."""
    if path.suffix[1:].lower() not in FORMATS:
        raise ConfigError(f"the plot's name must end in .png, .svg or .pdf, which {path} does not")
    if not path.parent.is_dir():
        raise ConfigError(f"cannot write {path}: there is no folder {path.parent}")


def draw(findings: Findings, path: Path) -> None:
    report = findings.report
    names = [*["speeds"] * bool(report["workloads"]), *(WAITS if findings.loads else ())]
    figure = Figure(figsize=(max(7, 4.4 * len(names)), 3.8), layout="constrained")
    figure.suptitle(f"{report['model']}: {report['weights']} weights, {report['kernels']} kernels")
    for name, axes in figure.subplot_mosaic([names]).items():
        axes.spines[["top", "right"]].set_visible(False)
        if name == "speeds":
            draw_speeds(axes, report["workloads"])
        else:
            draw_waits(axes, name, findings)
    try:
        figure.savefig(path, dpi=150)
    except OSError as error:
        raise ConfigError(f"cannot write {path}: {error.strerror}") from None


def draw_speeds(axes: Axes, rows: list[dict[str, Any]]) -> None:
    labels = [
        f"{row['name']}\n{row['requests']} x ({row['prompt_tokens']} + {row['new_tokens']})" for row in rows
    ]
    speeds = [row["tokens_per_second"] for row in rows]
    errors = [[abs(speed[end] - speed["median"]) for speed in speeds] for end in ("least", "most")]
    bars = axes.barh(labels, [speed["median"] for speed in speeds], 0.6, xerr=errors, capsize=3)
    axes.bar_label(bars, [f"{speed['median']:,.1f}" for speed in speeds], padding=4)
    axes.set(title="Speed: median and range", xlabel="tokens/s")
    axes.margins(x=0.2)
    axes.invert_yaxis()


def draw_waits(axes: Axes, name: str, findings: Findings) -> None:
    for row, replies in zip(findings.report["load"], findings.loads, strict=True):
        label = "{requests_per_second:g} requests/s: p50 {p50:,.0f}, p99 {p99:,.0f}".format(
            **row, **row[name]
        )
        axes.ecdf(load.waits(replies)[name], label=label)
    axes.set(title=f"{WAITS[name]} under load", xlabel="ms", ylabel="share within this time")
    axes.set(xlim=(0, None), ylim=(0, 1.02))
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    axes.grid(alpha=0.3)
    axes.legend(loc="lower right", fontsize="small")
