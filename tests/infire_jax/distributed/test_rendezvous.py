"""Hosts that meet over real sockets, here as threads."""

import socket
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from infire_jax import ConfigError, Unavailable
from infire_jax.distributed import handshake, rendezvous


def meet(*hosts):
    """Each host is its count, its rank and perhaps its key."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        coordinator = f"127.0.0.1:{probe.getsockname()[1]}"
    with ThreadPoolExecutor(len(hosts)) as pool:
        return [pool.submit(rendezvous.meet, coordinator, *host) for host in hosts]


def test_every_pair_is_linked_and_all_learn_why_one_left():
    group = [future.result()[0] for future in meet((3, 2, "k"), (3, 1, "k"), (3, 0, "k"))][::-1]
    for hosts in group:
        hosts.broadcast("test", {"from": np.full((2, 3), hosts.rank, np.float32)})
    for hosts in group:
        for other in {0, 1, 2} - {hosts.rank}:
            assert hosts.receive(other, "test")["from"].tolist() == [[other] * 3] * 2
    group[2].close(ConfigError("its disk is full"))
    for hosts in group[:2]:
        with pytest.raises(Unavailable, match="host 2 stopped: its disk is full"):
            hosts.receive(1 - hosts.rank, "test")


@pytest.mark.parametrize("key", [None, "another"])
def test_a_host_with_another_key_is_turned_away_and_the_meeting_goes_on(key):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        coordinator = f"127.0.0.1:{probe.getsockname()[1]}"
    with ThreadPoolExecutor() as pool:
        first = pool.submit(rendezvous.meet, coordinator, 2, 0, "k")
        with pytest.raises(ConfigError, match="differ in their API key"):
            rendezvous.meet(coordinator, 2, 1, key)
        second, _ = rendezvous.meet(coordinator, 2, 1, "k")
    second.send(0, "test", 7)
    assert first.result()[0].receive(1, "test") == 7
    second.close()


def test_a_host_does_not_follow_a_coordinator_that_only_echoes_its_proof():
    with socket.create_server(("127.0.0.1", 0)) as door, ThreadPoolExecutor() as pool:
        attending = pool.submit(rendezvous.meet, f"127.0.0.1:{door.getsockname()[1]}", 2, 1, "k")
        with door.accept()[0] as link:
            handshake.say(link, {"challenge": "0"})
            handshake.say(link, handshake.hear(link, 60))
            with pytest.raises(ConfigError, match="differ in their API key"):
                attending.result()


@pytest.mark.parametrize(
    ("hosts", "message"),
    [
        ([(2, 0), (3, 1)], "host 0 expects 2 hosts, but host 1 expects 3"),
        ([(3, 0), (3, 1), (3, 1)], "two hosts have the rank 1"),
        ([(3, 0), (3, 1)], "still no host of rank 2"),
        ([(2, 1)], "cannot reach the coordinator"),
        ([(2, 2)], "choose from 0 to 1"),
    ],
)
def test_hosts_that_do_not_fit_are_all_told_why(monkeypatch, hosts, message):
    monkeypatch.setattr(rendezvous, "RENDEZVOUS_SECONDS", 2)
    for future in meet(*hosts):
        with pytest.raises(ConfigError, match=message):
            future.result()
