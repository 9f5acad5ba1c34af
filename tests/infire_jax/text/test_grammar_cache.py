"""Compiled grammars are kept. The tests count llguidance's compilations."""

import threading
from concurrent.futures import ThreadPoolExecutor

import llguidance
import pytest

from infire_jax import InvalidRequest, SamplingParams
from infire_jax.text.grammar import cache
from tests.checkpoints import EOS_ID
from tests.infire_jax.text.test_grammar import allowed, grammar_of, validator_of


@pytest.fixture
def validator(tiny_model):
    return validator_of(tiny_model)


@pytest.fixture
def compiled(monkeypatch):
    sources, real = [], llguidance.LLMatcher

    def counted(tokens, source, **options):
        sources.append(source.removeprefix("start: ").strip("/"))
        return real(tokens, source, **options)

    monkeypatch.setattr(llguidance, "LLMatcher", counted)
    return sources


def test_requests_and_workers_share_a_grammar_but_not_its_stop_tokens_or_place(validator, compiled):
    job = validator.validate((1,), SamplingParams(regex="[a,]b?"))
    matcher = job.request.grammar.start()
    matcher.advance(b"a")
    assert allowed(matcher) == [ord("b"), EOS_ID]
    assert allowed(grammar_of(validator, regex="[a,]b?", stop_token_ids=[ord(",")]).start()) == [ord("a")]
    assert allowed(validator.compile(job.request.grammar.source, job.request.sampling).start()) == [*b",a"]
    assert compiled == ["[a,]b?"]


def test_a_refusal_is_remembered_and_blames_each_request_s_own_field(validator, compiled):
    with pytest.raises(InvalidRequest, match="unclosed group") as first:
        grammar_of(validator, regex="(")
    with pytest.raises(InvalidRequest, match="unclosed group") as second:
        cache.cached_grammar("start: /(/", validator.tokenizer, 320, ())
    assert (first.value.param, second.value.param, compiled) == ("regex", None, ["("])


def test_scopes_share_nothing(validator, compiled):
    for scope in (b"", b"one", b"two", b"one"):
        cache.cached_grammar("start: /a/", validator.tokenizer, 320, (), scope)
    assert len(compiled) == 3


def test_the_least_recently_used_grammar_goes_first(validator, compiled, monkeypatch):
    monkeypatch.setattr(cache, "MAX_ENTRIES", 2)
    for regex in "abacab":
        grammar_of(validator, regex=regex)
    assert compiled == list("abcb")


def test_large_grammars_take_more_room_and_one_that_never_fits_takes_none(validator, compiled, monkeypatch):
    real = cache.compile_source
    sizes = {"a": 4, "b": 4, "c": 4, "d": 11}
    monkeypatch.setattr(cache, "MAX_BYTES", 10)
    monkeypatch.setattr(
        cache,
        "compile_source",
        lambda source, *rest: real(source, *rest)._replace(approximate_bytes=sizes[source[-2]]),
    )
    for regex in "abdabca":
        grammar_of(validator, regex=regex)
    assert compiled == list("abdca")


@pytest.mark.parametrize("fails", [False, True])
def test_requests_that_come_together_compile_once_and_hold_up_no_other(
    validator, compiled, monkeypatch, fails
):
    real, waiting, go_on = cache.compile_source, threading.Semaphore(0), threading.Event()

    def slow(source, *rest):
        if "slow" in source and not go_on.is_set():
            waiting.release()
            assert go_on.wait(60)
            if fails:
                raise MemoryError
        return real(source, *rest)

    class Watched(cache.Future):
        def result(self):
            waiting.release()
            return super().result(60)

    monkeypatch.setattr(cache, "compile_source", slow)
    monkeypatch.setattr(cache, "Future", Watched)
    with ThreadPoolExecutor(4) as pool:
        requests = [pool.submit(grammar_of, validator, regex="slow") for _ in range(4)]
        assert all(waiting.acquire(timeout=60) for _ in requests)
        grammar_of(validator, regex="quick")
        go_on.set()
    assert [isinstance(request.exception(), MemoryError) for request in requests] == [fails] * 4
    grammar_of(validator, regex="slow")
    assert compiled == ["quick", "slow"]
