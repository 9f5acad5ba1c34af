"""Decode speed of one request from FP8, beside compressed BF16 of the same shapes.

    python scripts/bench_formats.py HuggingFaceTB/SmolLM2-1.7B-Instruct --cache smollm2-fp8

The projections of a BF16 checkpoint are rounded to FP8 in blocks of 128 x 128, as published checkpoints are.
The two engines then take turns in one process, and a ratio is the median of the rounds' own ratios.
"""

import argparse
import contextlib
import functools
import itertools
import json
import shutil
import sys
import tempfile
from pathlib import Path

import numpy as np

from infire_jax import InfireError
from infire_jax.bench import rounds
from infire_jax.bench.streams import stream_all
from infire_jax.bench.subjects import Local
from infire_jax.bench.workloads import Runner, Workload
from infire_jax.checkpoint import TensorInfo, locate, open_tensors, read_json
from infire_jax.checkpoint.files import INDEX_SUFFIX
from infire_jax.checkpoint.safetensors import dump_header
from infire_jax.checkpoint.source import Shard, as_bytes
from infire_jax.progress import progress
from unweight.cpu import cores
from unweight.formats import FP8
from unweight.formats.fp8 import E4M3

PROMPT = "The history of the printing press begins in the fifteenth century, when"
LARGEST_CODE = 448
QUANTIZATION = {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": list(FP8.block)}


def rounded(weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """A matrix's codes and scales. Each block's largest weight takes the largest code."""
    (rows, columns), (height, width) = weights.shape, FP8.block
    padded = np.pad(weights.astype(np.float32), ((0, -rows % height), (0, -columns % width)))
    blocks = padded.reshape(len(padded) // height, height, -1, width)
    largest = np.abs(blocks).max(axis=(1, 3), keepdims=True)
    scales = np.where(largest > 0, largest / LARGEST_CODE, 1)
    codes = (blocks / scales).reshape(padded.shape)[:rows, :columns]
    return codes.astype(E4M3, order="C"), np.ascontiguousarray(scales[:, 0, :, 0])


def write_fp8(model: str, folder: Path) -> None:
    """Write the rounded checkpoint, unless the folder holds it already. config.json comes last."""
    source = locate(model)
    config = read_json(source / "config.json") | {"quantization_config": QUANTIZATION, "_name_or_path": model}
    if (folder / "config.json").is_file() and read_json(folder / "config.json") == config:
        return
    folder.mkdir(parents=True, exist_ok=True)
    if any(folder.iterdir()):
        sys.exit(f"error: {folder} is neither empty nor a whole FP8 copy of {model}")
    with (
        contextlib.closing(open_tensors(source)) as tensors,
        (folder / "model.safetensors").open("wb") as file,
    ):
        chosen, infos = {name for name in tensors.infos if name.endswith("_proj.weight")}, {}
        for name, info in tensors.infos.items():
            infos[name] = info
            for part in FP8.parts if name in chosen else ():
                infos[name + part.suffix] = TensorInfo(part.shape_for(*info.shape), part.dtypes[0])
        file.write(dump_header(Shard("model.safetensors", {"format": "pt"}, tuple(infos)), infos))
        with progress("rounding", len(tensors.infos), "tensor") as bar:
            for name in tensors.infos:
                for array in rounded(tensors.read(name)) if name in chosen else [tensors.read(name)]:
                    file.write(as_bytes(array).data)
                bar.update()
        for name in tensors.model_files:
            if name != "config.json" and not name.endswith(INDEX_SUFFIX):
                shutil.copyfile(source / name, folder / name)
    (folder / "config.json").write_text(json.dumps(config, indent=2), encoding="utf-8")


def run(arguments: argparse.Namespace, stack: contextlib.ExitStack) -> None:
    folder = arguments.cache or Path(stack.enter_context(tempfile.TemporaryDirectory()))
    write_fp8(arguments.model, folder)
    engines = {
        name: stack.enter_context(Local(model, cpu_threads=arguments.threads, max_num_seqs=1))
        for name, model in (("fp8", folder), ("unweight", arguments.model))
    }
    prompt = engines["fp8"].encode(PROMPT)
    runners: dict[str, Runner] = {name: functools.partial(stream_all, llm) for name, llm in engines.items()}
    replies = rounds.alternate(
        "decode", runners, itertools.repeat([prompt]), arguments.tokens, arguments.rounds
    )
    workload = Workload(1, len(prompt), arguments.tokens)
    speeds = {name: [workload.speed(each) for each in replies[name]] for name in runners}
    ratio = rounds.ratio(speeds["fp8"], speeds["unweight"])
    report = {
        "kernels": {name: llm.about().kernels for name, llm in engines.items()},
        "weight_bytes": {name: llm.about().weight_bytes for name, llm in engines.items()},
        "tokens_per_second": {name: rounds.spread(each)["median"] for name, each in speeds.items()},
        "ratio": ratio["median"],
        "ratio_range": [ratio["least"], ratio["most"]],
        "equal_leading_tokens": rounds.equal_leading_tokens(replies["fp8"], replies["unweight"]),
    }
    print(json.dumps(report, indent=2))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--cache", type=Path, help="keep the FP8 checkpoint in this folder, or reuse it")
    parser.add_argument("--tokens", type=int, default=24)
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--threads", type=int, default=cores())
    arguments = parser.parse_args()
    if arguments.tokens < 2 or arguments.rounds < 1:
        parser.error("--tokens must be at least 2, and --rounds at least 1")
    try:
        with contextlib.ExitStack() as stack:
            run(arguments, stack)
    except InfireError as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
