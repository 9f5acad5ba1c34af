"""`infire generate`: stream one reply."""

import argparse
import contextlib
import dataclasses
import json
import logging
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import infire_jax
from infire_jax.errors import ConfigError, InvalidRequest
from infire_jax.frontend import values
from infire_jax.frontend.blocking import ChatOptions
from infire_jax.frontend.params import SamplingParams
from infire_jax.frontend.prompts import REASONING_EFFORTS
from infire_jax.frontend.results import Result, join
from infire_serve.client_flags import add_client_flags, credentials_of
from infire_serve.engine_flags import add_engine_flags, engine_options, flag

logger = logging.getLogger("infire_jax")


def register(subparsers: Any) -> None:
    summary = "stream a reply to a prompt"
    parser = subparsers.add_parser("generate", help=summary, description=summary)
    parser.add_argument("prompt", metavar="PROMPT", help="what to ask; - reads it from standard input")
    parser.add_argument("--raw", action="store_true", help="continue the text, with no chat template")
    parser.add_argument(
        "--max-tokens",
        type=int,
        metavar="N",
        help="the most new tokens (default: what fits; 1024 with --raw)",
    )
    parser.add_argument(
        "--temperature", type=float, metavar="T", help="0 is greedy (default: the model's, or 1)"
    )
    parser.add_argument("--seed", type=int, metavar="S", help="the same seed gives the same reply")
    parser.add_argument(
        "--reasoning-effort", choices=REASONING_EFFORTS, help="for the chat template; none turns thinking off"
    )
    parser.add_argument("--json", action="store_true", help="print the whole result as one JSON object")
    parser.add_argument(
        "--server", metavar="HOST:PORT", help="ask a running `infire serve`, and load nothing"
    )
    shape = parser.add_argument_group("structured output").add_mutually_exclusive_group()
    shape.add_argument("--json-schema", metavar="SCHEMA", help="a JSON Schema for the reply, or its file")
    shape.add_argument("--json-object", action="store_true", default=None, help="reply with a JSON object")
    shape.add_argument("--regex", metavar="PATTERN", help="the whole reply matches this")
    shape.add_argument("--choice", action="append", metavar="TEXT", help="reply with one of these; repeat it")
    add_client_flags(parser)
    add_engine_flags(parser)
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> None:
    params = SamplingParams(
        max_tokens=arguments.max_tokens,
        temperature=arguments.temperature,
        seed=arguments.seed,
        json_schema=_read_schema(arguments.json_schema),
        json_object=arguments.json_object,
        regex=arguments.regex,
        choices=arguments.choice,
    )
    text = _read_prompt(arguments.prompt)
    prompt = text if arguments.raw else [{"role": "user", "content": text}]
    if arguments.raw and arguments.reasoning_effort:
        raise ConfigError("--reasoning-effort has no effect with --raw, which uses no chat template")
    options: ChatOptions = {} if arguments.raw else {"reasoning_effort": arguments.reasoning_effort}
    with _open(arguments) as model, contextlib.closing(model.stream(prompt, params, **options)) as deltas:
        if arguments.json:
            _print_json(join(list(deltas)))
        elif _print_text(deltas).finish_reason == "length" and arguments.max_tokens is None:
            logger.warning(
                "the reply was cut at its default length or the context's end; "
                "see --max-tokens and --max-model-len"
            )


def _read_prompt(argument: str) -> str:
    try:
        text = sys.stdin.buffer.read().decode("utf-8-sig") if argument == "-" else argument
    except UnicodeDecodeError as error:
        raise InvalidRequest(f"standard input is not UTF-8: {error}") from None
    if not text:
        raise InvalidRequest("the prompt is empty")
    return values.text("the prompt", text)


def _read_schema(argument: str | None) -> str | None:
    if argument is None or argument.lstrip().startswith("{"):
        return argument
    try:
        data = Path(argument).read_bytes()
        return data.decode(json.detect_encoding(data))
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", None) or error
        raise InvalidRequest(f"cannot read the schema in {argument}: {reason}") from None


def _open(arguments: argparse.Namespace) -> "infire_jax.LLM | infire_jax.Client":
    options, credentials = engine_options(arguments), credentials_of(arguments)
    if arguments.server is None:
        return infire_jax.LLM(**options)
    if options:
        raise ConfigError(
            f"{flag(next(iter(options)))} has no effect with --server; give it to `infire serve`"
        )
    return infire_jax.Client(arguments.server, api_key=credentials.api_key, tls=credentials.tls)


def _print_text(deltas: Iterable[Result]) -> Result:
    """Print a reply, and return its last delta. Thinking goes to standard error, to keep a pipe clean."""
    printed = thinking = False
    try:
        for delta in deltas:
            printed = True
            print(delta.reasoning, end="", file=sys.stderr, flush=True)
            thinking = thinking or bool(delta.reasoning)
            if thinking and (delta.text or delta.finish_reason):
                print("\n", file=sys.stderr, flush=True)
                thinking = False
            print(delta.text, end="", flush=True)
    finally:
        if printed:  # also before an error's message, or the shell's prompt after Ctrl-C
            print(flush=True)
    return delta


def _print_json(result: Result) -> None:
    whole = {
        "text": result.text,
        "reasoning": result.reasoning,
        "token_ids": result.token_ids,
        "finish_reason": result.finish_reason,
        "seed": result.seed,
        "usage": dataclasses.asdict(result)["usage"],
        "system_fingerprint": result.system_fingerprint,
    }
    print(json.dumps(whole))
