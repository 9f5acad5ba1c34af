import pytest

from infire_jax import Unavailable
from infire_serve.router.pool import MAX_SESSIONS, SESSION_SLACK, Member, Pool, Work, prefix_keys


def pool_of(*loads, pages=100):
    sizes = {"max_model_len": 1000, "pages": pages, "page_size": 10}
    return Pool("decode", [Member(str(index), None, load=load, **sizes) for index, load in enumerate(loads)])


def work(tokens, session=""):
    return Work(len(tokens), len(tokens), prefix_keys(tokens, 10), session)


def chosen(pool, *arguments):
    member, tokens = pool.choose(*arguments)
    return int(member.address), tokens


def test_the_least_loaded_is_chosen_and_equals_take_turns():
    pool = pool_of(5, 3, 3)
    assert [chosen(pool, work([1]))[0] for _ in range(4)] == [1, 2, 1, 2]


@pytest.mark.parametrize(("load", "expected"), [(299, (0, 55)), (301, (1, 355))])
def test_a_prefix_is_worth_the_tokens_that_it_saves(load, expected):
    pool = pool_of(0, 0)
    assert chosen(pool, work([1] * 305)) == (0, 305)
    pool.members[0].load = load
    assert chosen(pool, work([1] * 305 + [2] * 50)) == expected


def test_the_same_page_after_another_beginning_is_no_prefix():
    pool = pool_of(0)
    pool.choose(work([1] * 10 + [2] * 10))
    assert chosen(pool, work([3] * 10 + [2] * 10 + [0])) == (0, 21)


def test_prefixes_are_forgotten_as_a_worker_evicts_them():
    pool = pool_of(0, pages=5)
    for token in (1, 2):
        pool.choose(work([token] * 30))
    assert [pool.members[0].missing(work([token] * 35)) for token in (1, 2)] == [15, 5]


def test_a_session_moves_only_when_its_worker_is_far_behind_or_gone():
    pool, request = pool_of(0, 0), work([1], "ada")
    first, second = pool.members
    assert pool.choose(request)[0] is first
    first.load = SESSION_SLACK - 1
    assert pool.choose(request)[0] is first
    first.load = SESSION_SLACK + 1
    assert pool.choose(request)[0] is second
    first.load = 0
    assert pool.choose(request)[0] is second
    second.problem = "gone"
    assert pool.choose(request)[0] is first


def test_the_oldest_session_is_forgotten():
    pool = pool_of(0, 1)
    for session in range(MAX_SESSIONS + 1):
        pool.choose(Work(1, 1, session=str(session)))
    pool.members[0].load = 2
    assert [chosen(pool, work([1], session))[0] for session in ("1", "0")] == [0, 1]


def test_one_that_failed_comes_last_and_one_that_is_too_short_never():
    pool = pool_of(0, 900, 0)
    pool.members[2].max_model_len = 5
    assert chosen(pool, work([1] * 6), pool.members[:1])[0] == 1
    with pytest.raises(Unavailable, match="holds 1001 tokens"):
        pool.choose(work([1] * 1001))
