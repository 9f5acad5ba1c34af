"""A full queue, deadlines, a stuck engine, draining and slow readers, at both doors."""

import json
import socket
import urllib.request
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest

from infire_jax import Client, Overloaded, SamplingParams, Unavailable
from infire_jax.rpc import inference_pb2 as pb
from infire_jax.rpc.inference_pb2_grpc import InferenceStub
from tests.entry_points import ENDLESS
from tests.probes import fetch, health_of, metrics_of, stuck
from tests.workers import eventually

SHORT = {"max_tokens": 3, "ignore_eos": True}


def complete(server, **fields):
    return fetch(f"{server.url}/v1/completions", {"prompt": "x", **SHORT, **fields})


def ask(client):
    return client.generate("x", SamplingParams(**SHORT))


def have_open(server, count):
    return eventually(lambda: server.admission.open_requests == count)


def test_a_full_queue_refuses_at_both_doors_until_there_is_room(serving, served_llm):
    server = serving(max_open_requests=2)
    with Client(server.address) as client, ThreadPoolExecutor() as threads:
        with stuck(served_llm._text_engine):
            by_grpc, by_http = threads.submit(ask, client), threads.submit(complete, server)
            have_open(server, 2)
            with pytest.raises(Overloaded, match="2 open requests, its --max-open-requests"):
                ask(client)
            assert [complete(server, stream=stream)[0] for stream in (False, True)] == [429, 429]
            assert health_of(server) is True
        assert (len(by_grpc.result().token_ids), by_http.result()[0], complete(server)[0]) == (3, 200, 200)
    assert metrics_of(server)["requests_refused_total"] == 3


def test_a_request_that_expires_or_hangs_up_in_the_queue_never_runs(serving, served_client, falls_idle):
    server = serving()
    hog = served_client.stream("x", SamplingParams(**ENDLESS | {"n": 8}))
    next(hog)
    with Client(server.address, timeout=0.5) as client, pytest.raises(Unavailable, match="timeout"):
        ask(client)
    request = urllib.request.Request(f"{server.url}/v1/completions", b'{"prompt": "x"}')
    with pytest.raises(TimeoutError):
        urllib.request.urlopen(request, timeout=0.5)
    eventually(lambda: metrics_of(server)["num_requests_waiting"] == 4)  # the hog's own
    hog.close()
    assert falls_idle()
    metrics = metrics_of(server)
    assert metrics["request_success_total abort"] > 0 == metrics["generation_tokens_total"]


def test_a_stuck_engine_fails_its_health_and_its_requests_and_may_recover(serving, served_llm, falls_idle):
    ask(served_llm)  # compiling would count as a stall
    server = serving(stall_seconds=1)
    with Client(server.address) as client, ThreadPoolExecutor() as threads:
        with stuck(served_llm._text_engine):
            by_http = threads.submit(complete, server)
            for _ in ("open", "new"):
                with pytest.raises(Unavailable, match="no progress for 1 s"):
                    ask(client)
            assert by_http.result()[0] == 503
            eventually(lambda: health_of(server) is False)
        assert falls_idle()
        eventually(lambda: health_of(server))
        assert len(ask(client).token_ids) == 3


def test_draining_refuses_new_requests_and_lets_open_ones_finish(serving, served_llm):
    server = serving(drain_seconds=300)
    with Client(server.address) as client, ThreadPoolExecutor() as threads:
        with stuck(served_llm._text_engine):
            by_grpc, by_http = threads.submit(ask, client), threads.submit(complete, server)
            have_open(server, 2)
            draining = threads.submit(server.drain)
            eventually(lambda: health_of(server) is False)
            with pytest.raises(Unavailable, match="shutting down"):
                ask(client)
            assert complete(server)[0] == 503 and not draining.done()
        assert (len(by_grpc.result().token_ids), by_http.result()[0], draining.result(60)) == (3, 200, None)


def test_readers_that_stall_lose_their_streams_and_hold_nothing(serving, served_client, monkeypatch):
    """The sockets' buffers are kept small, and each delta large, so that the server soon has to wait."""
    monkeypatch.setattr("infire_serve.async_results.LAG_SECONDS", 0.5)
    server, sampling = serving(), ENDLESS | {"logprobs": 20}
    small = [("grpc.http2.bdp_probe", 0), ("grpc.http2.lookahead_bytes", 1024)]
    with grpc.insecure_channel(server.address, small) as channel, socket.socket() as raw:
        stalled = InferenceStub(channel).Stream(pb.GenerateRequest(prompt="x", sampling=sampling))
        raw.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1024)
        raw.connect(("127.0.0.1", int(server.url.rpartition(":")[2])))
        (connection,) = eventually(lambda: server._http._runner.server.connections)
        eventually(lambda: connection.transport).get_extra_info("socket").setsockopt(
            socket.SOL_SOCKET, socket.SO_SNDBUF, 1024
        )
        body = json.dumps({"prompt": "x", "stream": True, **sampling})
        raw.sendall(f"POST /v1/completions HTTP/1.0\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode())

        eventually(lambda: metrics_of(server)["request_success_total abort"] == 2)
        eventually(lambda: metrics_of(server)["kv_cache_usage_perc"] == 0)
        assert len(ask(served_client).token_ids) == 3
        with pytest.raises(grpc.RpcError) as caught:
            list(stalled)
        assert caught.value.code() == grpc.StatusCode.RESOURCE_EXHAUSTED
        with raw.makefile("rb") as reply:
            assert b"reader fell 0.5 s behind" in reply.read()
