"""`infire generate`: stream one reply."""

import argparse
import contextlib
import dataclasses
import json
import logging
import sys
from collections.abc import Iterable
from typing import Any

import infire_jax
from infire_jax.errors import ConfigError, InvalidRequest
from infire_jax.frontend import values
from infire_jax.frontend.params import SamplingParams
from infire_jax.frontend.results import Result, join
from serve.engine_flags import add_engine_flags, engine_options, flag

logger = logging.getLogger("infire_jax")


def register(subparsers: Any) -> None:
    summary = "stream a reply to a prompt"
    parser = subparsers.add_parser("generate", help=summary, description=summary)
    parser.add_argument("prompt", metavar="PROMPT", help="what to ask; - reads it from standard input")
    parser.add_argument("--raw", action="store_true", help="continue the text, with no chat template")
    parser.add_argument(
        "--max-tokens", type=int, metavar="N", help="the most new tokens (default: the model's, or 1024)"
    )
    parser.add_argument(
        "--temperature", type=float, metavar="T", help="0 is greedy (default: the model's, or 1)"
    )
    parser.add_argument("--seed", type=int, metavar="S", help="the same seed gives the same reply")
    parser.add_argument("--json", action="store_true", help="print the whole result as one JSON object")
    parser.add_argument(
        "--server", metavar="HOST:PORT", help="ask a running `infire serve`, and load nothing"
    )
    add_engine_flags(parser)
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> None:
    params = SamplingParams(
        max_tokens=arguments.max_tokens, temperature=arguments.temperature, seed=arguments.seed
    )
    text = _read_prompt(arguments.prompt)
    prompt = text if arguments.raw else [{"role": "user", "content": text}]
    with _open(arguments) as model, contextlib.closing(model.stream(prompt, params)) as deltas:
        if arguments.json:
            _print_json(join(list(deltas)))
        elif _print_text(deltas).finish_reason == "length" and arguments.max_tokens is None:
            logger.warning("the reply was cut at its default length; --max-tokens sets another")


def _read_prompt(argument: str) -> str:
    try:
        text = sys.stdin.buffer.read().decode("utf-8-sig") if argument == "-" else argument
    except UnicodeDecodeError as error:
        raise InvalidRequest(f"standard input is not UTF-8: {error}") from None
    if not text:
        raise InvalidRequest("the prompt is empty")
    return values.text("the prompt", text)


def _open(arguments: argparse.Namespace) -> "infire_jax.LLM | infire_jax.Client":
    options = engine_options(arguments)
    if arguments.server is None:
        return infire_jax.LLM(**options)
    if options:
        raise ConfigError(
            f"{flag(next(iter(options)))} has no effect with --server; give it to `infire serve`"
        )
    return infire_jax.Client(arguments.server)


def _print_text(deltas: Iterable[Result]) -> Result:
    """Returns the last delta."""
    printed = False
    try:
        for delta in deltas:
            printed = True
            print(delta.text, end="", flush=True)
    finally:
        if printed:  # also before an error's message, or the shell's prompt after Ctrl-C
            print(flush=True)
    return delta


def _print_json(result: Result) -> None:
    whole = {
        "text": result.text,
        "token_ids": result.token_ids,
        "finish_reason": result.finish_reason,
        "seed": result.seed,
        "usage": dataclasses.asdict(result)["usage"],
    }
    print(json.dumps(whole))
