"""The flags that go with `--server`."""

import argparse
from typing import TYPE_CHECKING

from infire_jax.errors import ConfigError
from infire_serve.engine_flags import flag

if TYPE_CHECKING:
    from infire_jax.rpc.credentials import Credentials


def add_client_flags(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("with --server")
    group.add_argument("--api-key", metavar="KEY", help="the server's key (default: $INFIRE_API_KEY)")
    group.add_argument("--tls", action="store_true", help="use TLS, and trust the public authorities")
    group.add_argument("--tls-ca", metavar="FILE", help="use TLS, and trust the certificates in this file")


def credentials_of(arguments: argparse.Namespace) -> "Credentials":
    from infire_jax.rpc.credentials import Credentials

    if arguments.server is not None:
        tls = arguments.tls if arguments.tls_ca is None else arguments.tls_ca
        return Credentials.of_caller(arguments.api_key, tls)
    if given := [name for name in ("api_key", "tls", "tls_ca") if getattr(arguments, name)]:
        raise ConfigError(f"{flag(given[0])} has no effect without --server")
    return Credentials()
