"""`infire route`: the service of `infire serve`, in front of prefill and decode workers."""

import argparse
import logging
from typing import Any

from serve.lifetime import add_listening_flags, until_stopped

logger = logging.getLogger("infire_jax")


def register(subparsers: Any) -> None:
    summary = "serve over gRPC from prefill and decode workers"
    parser = subparsers.add_parser("route", help=summary, description=summary)
    for role in ("prefill", "decode"):
        parser.add_argument(
            f"--{role}",
            action="append",
            required=True,
            metavar="HOST:PORT",
            help=f"the gRPC port of an `infire serve --role {role}`; repeat it for each",
        )
    add_listening_flags(parser)
    parser.add_argument(
        "--max-open-requests",
        type=int,
        default=1024,
        metavar="N",
        help="further ones get RESOURCE_EXHAUSTED (default: %(default)s)",
    )
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> None:
    with until_stopped() as signals:
        from infire_jax.frontend.text_engine import TextEngine
        from serve.router.router import Router
        from serve.rpc.server import Server

        router = Router(arguments.prefill, arguments.decode, arguments.max_open_requests)
        with Server(arguments.host, arguments.grpc_port) as server:
            logger.info("listening on %s; not ready until a prefill and a decode worker are", server.address)
            server.run_beside(router.run)
            signals.wait(until=router.fleet.assembled.done)
            router.warm_up()
            server.serve(TextEngine.around(router))
            info = router.info
            logger.info("max_model_len is %d, the least among the workers", info.max_model_len)
            logger.info("ready: serving %s on %s", info.model, server.address)
            signals.wait()
