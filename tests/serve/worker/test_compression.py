import pytest

from infire_serve.worker.compression import REMEMBERED_HOSTS, Link, Links

BLOCK = 3 << 20
GIGABIT = 125e6


def after_writes(link, gigabits, count=100, size=BLOCK):
    for _ in range(count):
        link.observe(size, size / (gigabits * GIGABIT))
    return link.compress


def test_auto_follows_the_speed_of_the_link():
    link = Link("auto")
    assert not link.compress
    assert [after_writes(link, gigabits) for gigabits in (10, 1, 25)] == [False, True, False]


def test_small_writes_say_nothing_about_a_link():
    assert not after_writes(Link("auto"), 0.01, size=1000)


@pytest.mark.parametrize(
    ("mode", "peer", "expected"),
    [
        ("auto", "ipv4:192.0.2.1:4711", True),
        ("auto", "ipv6:%5B2001:db8::1%5D:4711", True),
        ("auto", "ipv4:127.0.0.1:4711", False),
        ("auto", "ipv6:%5B::1%5D:4711", False),
        ("on", "ipv4:127.0.0.1:4711", True),
        ("off", "ipv4:192.0.2.1:4711", False),
    ],
)
def test_a_slow_link_is_remembered_by_its_host(mode, peer, expected):
    """The peers are only names here; nothing connects."""
    links = Links(mode)
    after_writes(links.to(peer), 1)
    assert links.to(peer.replace("4711", "4712")).compress == expected


def test_only_the_hosts_of_late_are_remembered():
    links = Links("auto")
    gone, busy = links.to("ipv4:192.0.2.1:1"), links.to("ipv4:192.0.2.2:1")
    for number in range(REMEMBERED_HOSTS):
        links.to(f"ipv6:[2001:db8::{number:x}]:1")
        assert links.to("ipv4:192.0.2.2:1") is busy
    assert links.to("ipv4:192.0.2.1:1") is not gone
