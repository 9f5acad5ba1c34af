"""Callers that connect and then send too little, or read nothing."""

import contextlib
import json
import socket
import threading

import grpc
import pytest

from infire_jax import Client, Overloaded, SamplingParams, Unavailable
from infire_jax.rpc import inference_pb2 as pb
from infire_jax.rpc.inference_pb2_grpc import InferenceStub
from tests.entry_points import ENDLESS
from tests.probes import fetch
from tests.workers import eventually

HALF_A_REQUEST = b"POST /v1/completions HTTP/1.1\r\nHost: x\r\nContent-Length: 1000\r\n\r\n{"
SHORT = {"prompt": "x", "max_tokens": 1}


def connect(address, data=b""):
    connection = socket.create_connection(("127.0.0.1", int(address.rpartition(":")[2])), timeout=120)
    connection.sendall(data)
    return connection


def until_closed(connection):
    received = b""
    with connection, contextlib.suppress(ConnectionResetError):
        while data := connection.recv(65536):
            received += data
    return received


@contextlib.contextmanager
def call_without_a_message(address):
    released = threading.Event()
    with grpc.insecure_channel(address) as channel:
        try:
            call = channel.stream_unary("/infire.v1.Inference/Generate").future(iter(released.wait, True))
            yield call  # which is cancelled once nothing refers to it
        finally:
            released.set()


def have_open(server, count):
    return eventually(lambda: server.admission.open_requests == count)


def test_an_upload_counts_from_its_first_byte_and_may_finish_during_a_drain(serving):
    server = serving(max_open_requests=2)
    with connect(server.url, HALF_A_REQUEST) as upload, call_without_a_message(server.address):
        have_open(server, 2)
        with Client(server.address) as client, pytest.raises(Overloaded):
            client.generate("x")
        server.admission.draining = True
        upload.sendall(json.dumps(SHORT)[1:].ljust(999).encode())
        assert upload.recv(12) == b"HTTP/1.1 200"
    have_open(server, 0)


def test_uploads_that_stall_and_connections_that_idle_are_ended(serving):
    server = serving(idle_seconds=0.5)
    sent = (b"", b"POST /v1/comp", b"GET /health HTTP/1.1\r\nHost: x\r\n\r\n", HALF_A_REQUEST)
    connections = [*(connect(server.url, data) for data in sent), connect(server.address)]
    with call_without_a_message(server.address) as call:
        assert call.code() == grpc.StatusCode.DEADLINE_EXCEEDED and "had not arrived" in call.details()
    *replies, _ = map(until_closed, connections)
    assert [reply[:12] for reply in replies] == [b"", b"", b"HTTP/1.1 200", b"HTTP/1.1 408"]
    assert have_open(server, 0) and not server._http.connections.open


def test_a_client_whose_connection_was_closed_for_idling_goes_on(serving):
    server, states = serving(idle_seconds=0.5), []
    with Client(server.address) as client:
        params = SamplingParams(max_tokens=20, seed=0, ignore_eos=True)
        deltas = [next(paused := client.stream("x", params))]
        client._channel.subscribe(states.append)
        eventually(lambda: grpc.ChannelConnectivity.IDLE in states)
        client._channel.unsubscribe(states.append)
        assert client.generate("x", params).token_ids == [each.token_ids[0] for each in (*deltas, *paused)]


def test_a_request_that_waits_for_the_engine_is_not_idle(serving, served_client):
    server, hog = serving(idle_seconds=0.5), served_client.stream("x", SamplingParams(**ENDLESS | {"n": 4}))
    next(hog)
    with connect(server.url, HALF_A_REQUEST + json.dumps(SHORT)[1:].ljust(999).encode()) as patient:
        have_open(server, 1)
        for _ in range(2):
            until_closed(connect(server.url))
        hog.close()
        assert patient.recv(12) == b"HTTP/1.1 200"


def test_a_stalled_upload_gives_its_place_to_a_request_that_has_none(serving, monkeypatch):
    server = serving(max_open_requests=2)
    with connect(server.url, HALF_A_REQUEST) as older:
        have_open(server, 1)
        with connect(server.url, HALF_A_REQUEST):
            have_open(server, 2)
            monkeypatch.setattr("infire_serve.operations.admission.STALLED_SECONDS", 0)
            assert fetch(f"{server.url}/v1/completions", SHORT)[0] == 200
            assert older.recv(12) == b"HTTP/1.1 408" and have_open(server, 1)


def test_at_the_limit_an_http_connection_replaces_the_longest_idle_and_never_a_busy_one(serving):
    server = serving(max_connections=3)
    with contextlib.ExitStack() as stack:
        stack.enter_context(connect(server.url, HALF_A_REQUEST))
        have_open(server, 1)
        oldest, newer = connect(server.url), stack.enter_context(connect(server.url))
        assert fetch(f"{server.url}/v1/completions", SHORT)[0] == 200 and until_closed(oldest) == b""
        newer.sendall(HALF_A_REQUEST)
        eventually(lambda: len(server._http.connections.open) == 2)
        stack.enter_context(connect(server.url, HALF_A_REQUEST))
        have_open(server, 3)
        assert until_closed(connect(server.url)) == b"" and have_open(server, 3)


def test_grpc_connections_are_limited_too(serving):
    server, params = serving(max_connections=2), SamplingParams(max_tokens=1)
    with Client(server.address) as first, Client(server.address) as second, Client(server.address) as third:
        assert first.generate("x", params).usage and second.generate("x", params).usage
        with pytest.raises(Unavailable):
            third.generate("x", params)


def test_readers_that_never_read_lose_their_places(serving, falls_idle):
    """The sockets' buffers are kept small, and the replies large, so that the server soon has to wait."""
    server, sampling = serving(idle_seconds=1), {"max_tokens": 200, "ignore_eos": True, "logprobs": 20}
    small = [("grpc.http2.bdp_probe", 0), ("grpc.http2.lookahead_bytes", 1024)]
    server._http._listeners[0].sockets[0].setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 1024)
    with contextlib.ExitStack() as stack:
        channel = stack.enter_context(grpc.insecure_channel(server.address, small))
        stalled = InferenceStub(channel).Stream(pb.GenerateRequest(prompt="x", sampling=sampling | {"n": 2}))
        for stream in (False, True):
            raw = stack.enter_context(socket.socket())
            raw.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1024)
            raw.connect(("127.0.0.1", int(server.url.rpartition(":")[2])))
            body = json.dumps({"prompt": "x", "stream": stream, "n": 2, **sampling})
            raw.sendall(HALF_A_REQUEST + body[1:].ljust(999).encode())
        have_open(server, 3)
        have_open(server, 0)
        assert not server._http.connections.open and falls_idle()
        with pytest.raises(grpc.RpcError, match=r"fell 1 s behind|connection idle"):
            list(stalled)
