"""`infire plan`: find a sharding for some hardware, and say what it leaves for the KV cache."""

import argparse
import json
import shlex
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from infire_jax.columns import format_table
from infire_jax.engine.config import EngineConfig
from infire_jax.errors import ConfigError
from infire_jax.planner.hardware import Hardware
from infire_serve.engine_flags import engine_options, flag

SIZES = {
    "max_num_seqs": "the most sequences that run at once (default: the engine's on such cards)",
    "max_num_batched_tokens": "the token budget of a step with prompt tokens (default: the same)",
    "max_model_len": "the tokens of a sequence that must fit (default: as many as there is room for)",
    "tensor_parallel_size": "plan this layout, rather than search",
    "pipeline_parallel_size": "the same",
}


def register(subparsers: Any) -> None:
    summary = "find a sharding for some GPUs and estimate its memory, from config.json alone"
    parser = subparsers.add_parser("plan", help=summary, description=summary)
    parser.add_argument("model", metavar="MODEL", help="a Hugging Face id, a folder or a bundle")
    parser.add_argument("--revision", metavar="REV", help="a Hub branch, tag or commit of MODEL")
    parser.add_argument("--hardware", required=True, help="such as 2xH200, 8xH100 or 4x48GiB")
    parser.add_argument("--compile", action="store_true", help="check the reserve with XLA's own analysis")
    parser.add_argument("--json", action="store_true", help="print JSON, not tables")
    parser.add_argument("-o", "--output", type=Path, metavar="FILE", help="write the sharding to a new file")
    for name, description in SIZES.items():
        parser.add_argument(flag(name), type=int, metavar="N", help=description)
    parser.add_argument("--sharding", metavar="FILE", help="plan this file, rather than search")
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> None:
    config, hardware = EngineConfig(**engine_options(arguments)), Hardware.parse(arguments.hardware)
    import jax

    jax.config.update("jax_platforms", "cpu")  # the cards of this machine may be serving
    from infire_jax.planner.plan import plan

    result = plan(config, hardware, arguments.compile)
    if arguments.json:
        print(json.dumps(result, indent=2))
    else:
        print(*_paragraphs(result, arguments), sep="\n\n")
    if arguments.output:
        _write(arguments.output, result)


def _write(path: Path, plan: dict[str, Any]) -> None:
    if not plan["fits"]:
        raise ConfigError(f"{path} was not written, since the model does not fit")
    try:
        with path.open("x", encoding="utf-8") as file:
            file.write(plan["sharding_file"])
    except OSError as error:
        raise ConfigError(f"cannot write {path}: {error.strerror}") from None


def _paragraphs(plan: dict[str, Any], arguments: argparse.Namespace) -> Iterator[str]:
    dense, many = plan["uncompressed"], f"tokens in {plan['max_num_seqs']} sequences"
    yield (
        f"{plan['model']} on {plan['hardware']}, {plan['reserved_fraction']:.0%} of each card reserved,"
        f" for steps of {plan['max_num_seqs']:,} sequences and {plan['max_num_batched_tokens']:,} tokens.\n"
        "Estimated from config.json, at the usual rate of escapes. Nothing was run."
    )
    rows = [(_layout(each), *_totals(each)) for each in plan["layouts"]]
    yield format_table([("layout", "weights", "KV cache", "tokens", many), *rows])
    yield f"{'Chosen' if not plan['lacks_gib'] else 'Nearest'}: {_layout(plan)}. GiB on each device:"
    rows = [row for name, each in (("compressed", plan), ("dense", dense)) for row in _stages(name, each)]
    yield format_table([("", "devices", "layers", "weights", "reserve", "KV cache", "unused"), *rows])
    totals = [("compressed", *_totals(plan)), ("dense", *_totals(dense))]
    yield format_table([("in all", "weights", "KV cache", "tokens", many), *totals])
    if plan["state_gib"] and not plan["lacks_gib"]:
        yield (
            f"Each running sequence also keeps {plan['state_gib'] * 1024:,.0f} MiB of recurrent state"
            f" in the KV cache, so at most {plan['most_sequences']:,} can run at once."
        )
    if not plan["has_kernels"]:
        card = plan["hardware"].partition("x")[2]
        yield f"The {card} has no kernels of ours, so it would take the slow path, in plain XLA."
    if "compiled" in plan:
        yield from _compiled(plan["compiled"])
    if plan["lacks_gib"]:
        yield _advice(plan)
    elif plan["fits"]:
        given = {name: plan[name] for name in ("max_num_seqs", "max_num_batched_tokens")}
        given["max_model_len"] = arguments.max_model_len
        sizes = [word for name, size in given.items() if size for word in (flag(name), str(size))]
        file = str(arguments.output or "FILE")
        revision = ["--revision", arguments.revision] if arguments.revision else []
        command = ["infire", "serve", "--model", plan["model"], *revision, "--sharding", file, *sizes]
        yield f"A sequence can have {plan['max_model_len']:,} tokens. The sharding file:"
        yield plan["sharding_file"].rstrip()
        yield f"Serve it with: {shlex.join(command)}"


def _layout(plan: dict[str, Any]) -> str:
    sizes = [(name, plan["sharding"][name]) for name in ("tensor", "expert", "pipeline")]
    return " x ".join(f"{name} {size}" for name, size in sizes if size > 1) or "one device"


def _totals(plan: dict[str, Any]) -> tuple[str, ...]:
    weights = f"{plan['weights_gib']:,.2f} GiB"
    if plan["lacks_gib"]:
        return weights, f"a device lacks {plan['lacks_gib']:,.2f} GiB", "", ""
    tokens = plan["kv_cache_tokens"], plan["kv_cache_tokens_at_max_num_seqs"]
    return weights, f"{plan['kv_cache_gib']:,.2f} GiB", *(f"{count:,}" for count in tokens)


def _stages(name: str, plan: dict[str, Any]) -> Iterator[tuple[str, ...]]:
    for index, stage in enumerate(plan["stages"]):
        sizes = (f"{stage[f'{part}_gib']:.2f}" for part in ("weights", "reserve", "kv_cache", "unused"))
        places = " ".join(map(str, stage["devices"])), "{}-{}".format(*stage["layers"])
        yield "" if index else name, *places, *sizes


def _compiled(compiled: dict[str, Any]) -> Iterator[str]:
    rows = [
        (
            each["stage"],
            each["program"],
            each["tokens"],
            *(f"{each[key]:.2f}" for key in ("arguments_gib", "temporaries_gib")),
        )
        for each in compiled["programs"]
    ]
    yield f"Compiled for an {compiled['card']}, not run. XLA's analysis, in GiB on each device:"
    yield format_table([("stage", "program", "tokens", "arguments", "temporaries"), *rows])
    most = max(each["temporaries_gib"] for each in compiled["programs"])
    verdict = "fit in" if compiled["fits"] else "exceed"
    yield (
        f"{most:.2f} GiB of temporaries and {compiled['outside_xla_gib']:.2f} for NCCL and the CUDA context"
        f" {verdict} the reserve of {compiled['reserve_gib']:.2f}."
        + ("" if compiled["fits"] else " Lower --max-num-batched-tokens or --max-num-seqs.")
    )


def _advice(plan: dict[str, Any]) -> str:
    ways = [f"on {hardware}" for hardware in plan["would_fit"]]
    if plan["max_model_len"]:
        ways.append(f"here with --max-model-len {plan['max_model_len']}")
    return (
        f"It does not fit: for the weights and a sequence of {plan['needed_tokens']:,} tokens,"
        f" the tightest device lacks {plan['lacks_gib']:,.2f} GiB."
        + (f" It would fit {', or '.join(ways)}." if ways else "")
    )
