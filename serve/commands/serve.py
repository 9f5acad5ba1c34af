"""`infire serve`: answer gRPC calls until SIGINT or SIGTERM."""

import argparse
import contextlib
import logging
from typing import TYPE_CHECKING, Any

from infire_jax.engine.config import EngineConfig
from infire_jax.errors import ConfigError
from serve.engine_flags import add_engine_flags, engine_options
from serve.hosts import add_host_flags, among_hosts
from serve.lifetime import StopSignals, add_listening_flags, until_stopped

if TYPE_CHECKING:
    from infire_jax.hosts.group import Hosts

logger = logging.getLogger("infire_jax")


def register(subparsers: Any) -> None:
    summary = "serve a model over gRPC"
    parser = subparsers.add_parser("serve", help=summary, description=summary)
    add_listening_flags(parser)
    parser.add_argument(
        "--role",
        choices=("both", "prefill", "decode"),
        default="both",
        help="prefill and decode make a worker for `infire route` (default: %(default)s)",
    )
    parser.add_argument(
        "--kv-compression",
        choices=("auto", "on", "off"),
        help="whether a prefill worker compresses the KV that it sends (default: auto, on slow links only)",
    )
    add_engine_flags(parser)
    add_host_flags(parser)
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> None:
    config = EngineConfig(**engine_options(arguments))
    if arguments.role != "both" and arguments.coordinator is not None:
        raise ConfigError(f"--role {arguments.role} cannot go with --coordinator: a worker runs on one host")
    if arguments.kv_compression and arguments.role != "prefill":
        raise ConfigError("--kv-compression needs --role prefill, since the sender of the KV decides")
    with among_hosts(arguments, config) as hosts, until_stopped() as signals:
        if hosts.rank:
            from infire_jax.engine.engine import follow

            follow(config, hosts)
        else:
            _serve(config, hosts, arguments, signals)


def _serve(config: EngineConfig, hosts: "Hosts", arguments: argparse.Namespace, signals: StopSignals) -> None:
    from infire_jax.frontend.text_engine import TextEngine
    from serve.rpc.server import Server

    worker = None
    if arguments.role != "both":
        from serve.worker.service import WorkerService

        worker = WorkerService(arguments.kv_compression or "auto")
    with contextlib.ExitStack() as stop_last, Server(arguments.host, arguments.grpc_port, worker) as server:
        logger.info("listening on %s; not ready until the model is loaded and compiled", server.address)
        text_engine = TextEngine.load(config, role=arguments.role, hosts=hosts)
        stop_last.callback(text_engine.close)
        text_engine.engine.warm_up()
        server.serve(text_engine)
        part = f" as a {arguments.role} worker" if worker else ""
        logger.info("ready: serving %s%s on %s", config.model, part, server.address)
        signals.wait()
