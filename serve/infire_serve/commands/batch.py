"""`infire batch`: answer every row of a file, and resume where an earlier run stopped."""

import argparse
import contextlib
from pathlib import Path
from typing import TYPE_CHECKING, Any

from infire_jax import addresses
from infire_jax.engine.config import EngineConfig
from infire_jax.errors import ConfigError
from infire_jax.frontend import values
from infire_jax.frontend.params import SamplingParams, given
from infire_serve.client_flags import add_client_flags, credentials_of
from infire_serve.engine_flags import add_engine_flags, engine_options, flag
from infire_serve.interrupts import left_to_asyncio

if TYPE_CHECKING:
    from infire_serve.batch.job import BatchJob

SERVER_CONCURRENCY = 256
WAIT_SECONDS = 600
_SAMPLING = ("max_tokens", "temperature", "top_p", "top_k", "seed", "stop")


def register(subparsers: Any) -> None:
    summary = "answer every row of a file; run it again to resume"
    parser = subparsers.add_parser("batch", help=summary, description=summary)
    add = parser.add_argument
    kinds = "OpenAI batch or plain JSONL, CSV, or a prompt a line; - is standard input"
    add("-i", "--input", "--input-file", required=True, metavar="IN", help=kinds)
    add("-o", "--output", "--output-file", required=True, metavar="OUT", help="OpenAI batch output lines")
    add("--retry-errors", action="store_true", help="run the rows again that have an error in OUT")
    add("--server", metavar="HOST:PORT", help="use the gRPC port of a running server, and load nothing")
    add(
        "--concurrency",
        type=int,
        metavar="N",
        help=f"rows in flight (default: twice --max-num-seqs, or {SERVER_CONCURRENCY} with --server)",
    )
    add(
        "--wait",
        type=float,
        metavar="SECONDS",
        help=f"how long an outage of the --server may last (default: {WAIT_SECONDS})",
    )
    add("--served-model-name", nargs="+", metavar="NAME", help="what rows may call the model")

    add = parser.add_argument_group("input").add_argument
    add("--format", choices=("jsonl", "csv", "text"), help="default: by the suffix, or the first lines")
    add("--encoding", default="utf-8", help="of a file with no byte-order mark (default: %(default)s)")
    add("--prompt-column", default="prompt", metavar="NAME", help="or JSON key (default: %(default)s)")
    add(
        "--chat",
        action="store_true",
        help="send a plain prompt as a user's message, not as raw text",
    )

    add = parser.add_argument_group("sampling, for the rows that do not say").add_argument
    add("--max-tokens", type=int, metavar="N", help="the most new tokens")
    add("--temperature", type=float, metavar="T", help="0 is greedy")
    add("--top-p", type=float, metavar="P", help="sample from the likeliest tokens that add up to P")
    add("--top-k", type=int, metavar="K", help="sample from this many likeliest tokens")
    add("--seed", type=int, metavar="S", help="the same seed gives the same replies")
    add("--stop", action="append", metavar="TEXT", help="a string that ends a reply; repeat it for each")
    add_client_flags(parser)
    add_engine_flags(parser)
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> None:
    from infire_serve.batch.inputs import read_rows
    from infire_serve.batch.job import BatchJob
    from infire_serve.batch.ledger import ledger_of
    from infire_serve.batch.output import OutputFile
    from infire_serve.batch.rows import RowMaker

    _check(arguments)
    defaults = given(SamplingParams(**{name: getattr(arguments, name) for name in _SAMPLING}))
    maker = RowMaker(arguments.prompt_column, arguments.chat, defaults)
    with ledger_of(read_rows(arguments.input, arguments.format, arguments.encoding, maker)) as ledger:
        if not len(ledger):
            raise ConfigError(f"{arguments.input} has no rows")
        with OutputFile(arguments.output) as output:
            job = BatchJob(ledger, output)
            job.resume(arguments.retry_errors)
            job.record_bad_rows()
            if job.done < job.rows:
                _answer(job, arguments)
        job.report()


def _check(arguments: argparse.Namespace) -> None:
    options = engine_options(arguments)
    EngineConfig(**options)
    credentials_of(arguments)
    if arguments.server is not None:
        addresses.check(arguments.server)
        if misplaced := next(iter(options), arguments.served_model_name and "served_model_name"):
            raise ConfigError(f"{flag(misplaced)} has no effect with --server; give it to `infire serve`")
    elif arguments.wait is not None:
        raise ConfigError("--wait has no effect without --server")
    if arguments.concurrency is not None:
        values.whole_number("--concurrency", arguments.concurrency, 1, 2**16)
    values.number("--wait", arguments.wait or 0, 0, float("inf"))
    with contextlib.suppress(OSError):  # reading or writing will say what is wrong
        if Path(arguments.input).samefile(arguments.output):
            raise ConfigError("the input and the output are the same file")


def _answer(job: "BatchJob", arguments: argparse.Namespace) -> None:
    import asyncio

    from infire_serve.batch import targets
    from infire_serve.batch.dispatch import Dispatcher

    with contextlib.ExitStack() as stack:
        if arguments.server is None:
            config = EngineConfig(**engine_options(arguments))
            answer, most = stack.enter_context(targets.local(config, arguments.served_model_name or ()))
            patience = 0  # an engine that has failed stays so
        else:
            answer = stack.enter_context(targets.remote(arguments.server, credentials_of(arguments)))
            most, patience = SERVER_CONCURRENCY, WAIT_SECONDS if arguments.wait is None else arguments.wait
        stack.enter_context(left_to_asyncio())
        asyncio.run(job.run(Dispatcher(answer, arguments.concurrency or most, patience)))
