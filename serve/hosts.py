"""The flags that make one server of several processes, and how such a process ends."""

import argparse
import contextlib
import os
import signal
import sys
import time
import traceback
from collections.abc import Iterator
from typing import TYPE_CHECKING

from infire_jax.engine.config import EngineConfig
from infire_jax.errors import ConfigError, InfireError, Unavailable

if TYPE_CHECKING:
    from infire_jax.hosts.group import Hosts

COORDINATOR_GRACE_SECONDS = 1.0  # for the others to leave first: JAX aborts those whose coordinator is gone


def add_host_flags(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("several hosts", "run the same command on each, with its own rank")
    group.add_argument("--coordinator", metavar="HOST:PORT", help="where the host of rank 0 meets the others")
    group.add_argument("--num-hosts", type=int, metavar="N", help="how many take part")
    group.add_argument("--host-rank", type=int, metavar="R", help="this one's, from 0; rank 0 serves")


@contextlib.contextmanager
def among_hosts(arguments: argparse.Namespace, config: EngineConfig) -> Iterator["Hosts"]:
    """With several hosts the process ends with the block: JAX's own shutdown would wait for them all."""
    from infire_jax.hosts.group import Hosts

    given = (arguments.coordinator, arguments.num_hosts, arguments.host_rank)
    if given == (None, None, None):
        yield Hosts()
        return
    if None in given:
        raise ConfigError("several hosts take all of --coordinator, --num-hosts and --host-rank")
    from infire_jax.engine.placement import sharding_of
    from infire_jax.hosts.meeting import meet

    sharding_of(config)  # a mistake in the file need not wait for the other hosts
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # Python would not see it while JAX waits for them
    hosts, status = Hosts(), 1
    try:
        hosts = meet(*given)
        yield hosts
        status = 0
    except InfireError as error:
        print(f"infire: error: {error}", file=sys.stderr)
        hosts.fail(error)
    except BaseException as error:
        # A collective that loses a host fails a moment before the link does.
        time.sleep(0.2)
        print(f"infire: error: {hosts.failure}" if hosts.failure else traceback.format_exc(), file=sys.stderr)
        hosts.fail(Unavailable(repr(error)))
    finally:
        hosts.close()
        if hosts.rank == 0 and hosts.count > 1:
            time.sleep(COORDINATOR_GRACE_SECONDS)
        sys.stderr.flush()
        os._exit(status)
