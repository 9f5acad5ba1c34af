"""`infire serve`: answer gRPC calls until SIGINT or SIGTERM."""

import argparse
import contextlib
import logging
import signal
import time
from typing import TYPE_CHECKING, Any

from infire_jax.engine.config import EngineConfig
from serve.engine_flags import add_engine_flags, engine_options
from serve.hosts import add_host_flags, among_hosts

if TYPE_CHECKING:
    from infire_jax.hosts.group import Hosts

logger = logging.getLogger("infire_jax")


def register(subparsers: Any) -> None:
    summary = "serve a model over gRPC"
    parser = subparsers.add_parser("serve", help=summary, description=summary)
    parser.add_argument(
        "--host", default="127.0.0.1", metavar="H", help="the address to listen on (default: %(default)s)"
    )
    parser.add_argument(
        "--grpc-port", type=int, default=50051, metavar="P", help="0 takes a free one (default: %(default)s)"
    )
    add_engine_flags(parser)
    add_host_flags(parser)
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> None:
    config = EngineConfig(**engine_options(arguments))
    with among_hosts(arguments, config) as hosts:
        signals = _StopSignals()
        try:
            if hosts.rank:
                from infire_jax.engine.engine import follow

                follow(config, hosts)
            else:
                _serve(config, hosts, arguments.host, arguments.grpc_port, signals)
        except (KeyboardInterrupt, Exception):
            if not signals.received:
                raise
        logger.info("stopped")


class _StopSignals:
    """SIGINT and SIGTERM unwind the main thread, whether it is loading, compiling or waiting.

    They are also remembered, since an exception can get lost: JAX's garbage-collection hook swallows it,
    and an extension module that is being imported turns it into another.
    """

    def __init__(self) -> None:
        self.received = False
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, self._handle)

    def _handle(self, *_: object) -> None:
        self.received = True
        raise KeyboardInterrupt

    def wait(self) -> None:
        while not self.received:
            time.sleep(0.2)  # Python sees a signal that another thread took only when this one wakes


def _serve(config: EngineConfig, hosts: "Hosts", host: str, port: int, signals: _StopSignals) -> None:
    from infire_jax.frontend.text_engine import TextEngine
    from serve.rpc.server import Server

    with contextlib.ExitStack() as stop_last, Server(host, port) as server:
        logger.info("listening on %s; not ready until the model is loaded and compiled", server.address)
        text_engine = TextEngine.load(config, hosts=hosts)
        stop_last.callback(text_engine.close)
        text_engine.engine.warm_up()
        server.serve(text_engine)
        logger.info("ready: serving %s on %s", config.model, server.address)
        signals.wait()
