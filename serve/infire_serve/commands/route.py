"""`infire route`: the service of `infire serve`, in front of prefill and decode workers."""

import argparse
import logging
from typing import Any

from infire_jax.rpc.credentials import Credentials
from infire_serve.lifetime import settle_heap, until_stopped
from infire_serve.operations.logs import server_log
from infire_serve.options import add_server_flags, key_from, server_options

logger = logging.getLogger("infire_jax")

WORKER_KEY_VARIABLE = "INFIRE_WORKER_API_KEY"


def register(subparsers: Any) -> None:
    summary = "serve over gRPC and HTTP from prefill and decode workers"
    parser = subparsers.add_parser("route", help=summary, description=summary)
    for role in ("prefill", "decode"):
        parser.add_argument(
            f"--{role}",
            action="append",
            required=True,
            metavar="HOST:PORT",
            help=f"the gRPC port of an `infire serve --role {role}`; repeat it for each",
        )
    parser.add_argument(
        "--worker-api-key",
        metavar="KEY",
        help=f"the workers' key (default: ${WORKER_KEY_VARIABLE}, or else the router's own)",
    )
    parser.add_argument(
        "--chat-template", metavar="FILE", help="a Jinja file that replaces the workers' chat template"
    )
    add_server_flags(parser)
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> None:
    options, key = server_options(arguments), key_from(arguments.worker_api_key, WORKER_KEY_VARIABLE)
    credentials = Credentials(options.api_key if key is None else key, arguments.tls_ca or False)
    with server_log(arguments.log_level), until_stopped() as signals:
        from infire_jax.frontend.text_engine import TextEngine
        from infire_jax.text.chat_template import read_template_file
        from infire_serve.router.router import Router
        from infire_serve.server import Server

        chat_template = read_template_file(arguments.chat_template)
        router = Router(arguments.prefill, arguments.decode, credentials, options.stall_seconds)
        with Server(options, router=router) as server:
            logger.info("listening on %s; not ready until a prefill and a decode worker are", server.places)
            signals.wait(until=router.registry.assembled.done)
            router.warm_up()
            text_engine = TextEngine.around(router, chat_template)
            text_engine.warm_up()
            settle_heap()
            server.serve(text_engine)
            info = router.info
            try:
                logger.info("max_model_len is %d, the least among the workers", info.max_model_len)
                logger.info("ready: serving %s on %s", info.model, server.address)
                signals.wait()
            finally:
                server.drain()
