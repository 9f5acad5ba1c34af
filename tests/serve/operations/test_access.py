"""The API key, TLS and the size of a message, at both doors and between workers."""

import json
import logging
import socket
import subprocess

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

from infire_jax import Client, ConfigError, SamplingParams, Unauthenticated, Unavailable
from infire_jax.rpc import inference_pb2 as pb
from infire_jax.rpc import worker_pb2
from infire_jax.rpc.credentials import Credentials
from infire_jax.rpc.inference_pb2_grpc import InferenceStub
from infire_jax.rpc.wire import MAX_REQUEST_BYTES
from infire_serve.cli import build_parser
from infire_serve.operations.access import read_certificate, warn_if_exposed
from infire_serve.options import ServerOptions
from infire_serve.worker.sources import Sources
from tests.entry_points import local_server
from tests.probes import fetch, write_certificates
from tests.workers import Front, Worker, stub_of

KEY = "open sesame"
BODY = {"prompt": "x", "max_tokens": 4, "seed": 1, "ignore_eos": True}
PARAMS = SamplingParams(max_tokens=4, seed=1, ignore_eos=True)


@pytest.fixture(scope="module")
def certificates(tmp_path_factory):
    return write_certificates(tmp_path_factory.mktemp("tls"))


@pytest.fixture
def secure(certificates):
    return {"api_key": KEY, "tls_cert": certificates[1], "tls_key": certificates[2]}


@pytest.mark.parametrize("key", [None, "open", "open sesame!", "OPEN SESAME"])
def test_without_the_key_only_health_and_metrics_answer(serving, key):
    server = serving(api_key=KEY)
    with Client(server.address, api_key=key) as client:
        for call in (client.generate, lambda prompt: next(client.stream(prompt))):
            with pytest.raises(Unauthenticated, match="is wrong" if key else "needs an API key"):
                call("x")
    status, text = fetch(f"{server.url}/v1/completions", BODY, key)
    assert (status, json.loads(text)["error"]["code"]) == (401, "invalid_api_key")
    paths = ("/v1/models", "/nowhere", "/health/../v1/models", "/health", "/metrics")
    assert [fetch(server.url + path, key=key)[0] for path in paths] == [401, 401, 401, 200, 200]
    with grpc.insecure_channel(server.address) as channel:
        reply = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest())
    assert reply.status == reply.SERVING


def test_the_key_and_tls_open_both_doors(serving, secure, certificates, served_llm, monkeypatch):
    server, expected = serving(**secure), served_llm.generate("x", PARAMS).text
    monkeypatch.setenv("INFIRE_API_KEY", KEY)
    with Client(server.address, tls=certificates[0]) as client:
        assert client.generate("x", PARAMS).text == expected
    _, text = fetch(f"{server.url}/v1/completions", BODY, KEY, certificates[0])
    assert server.url.startswith("https://") and json.loads(text)["choices"][0]["text"] == expected


def test_tls_on_one_end_only_or_from_another_authority_fails(serving, secure, served, certificates, tmp_path):
    server, stranger = serving(**secure), write_certificates(tmp_path)[0]
    for address, tls, message in (
        (server.address, False, "only one end use TLS"),
        (served.address, certificates[0], "only one end use TLS"),
        (server.address, stranger, "CERTIFICATE_VERIFY_FAILED"),
    ):
        with Client(address, api_key=KEY, tls=tls) as client, pytest.raises(Unavailable, match=message):
            client.generate("x")
    with pytest.raises(OSError):
        fetch(server.url.replace("https", "http") + "/health")


def test_files_that_are_no_certificates_are_named(certificates, tmp_path):
    (_, cert, key), other_key = certificates, write_certificates(tmp_path)[2]
    for chain, private, message in (
        (cert, other_key, "do not belong together"),
        (key, cert, "not a certificate and its key"),
        (cert, "/no/such.pem", "cannot read /no/such.pem"),
    ):
        with pytest.raises(ConfigError, match=message), local_server(tls_cert=chain, tls_key=private):
            pass
    for tls, message in ((key, "holds no certificate"), ("/no/such.pem", "No such file")):
        with pytest.raises(ConfigError, match=message):
            Client("127.0.0.1:1", tls=tls)


@pytest.mark.parametrize(
    ("host", "key", "tls", "warning"),
    [
        ("localhost", None, False, None),
        ("0.0.0.0", None, True, "no --api-key"),
        ("::", KEY, False, "in the clear"),
        ("0.0.0.0", KEY, True, None),
    ],
)
def test_an_exposed_server_warns_of_what_it_lacks(caplog, certificates, host, key, tls, warning):
    warn_if_exposed(host, key, read_certificate(*certificates[1:]) if tls else None)
    warnings = [each.getMessage() for each in caplog.records if each.levelno == logging.WARNING]
    assert [warning in each for each in warnings] == [True] * bool(warning)


@pytest.mark.parametrize("host", ["0.0.0.0", "::", "192.0.2.1"])
def test_options_beyond_loopback_need_a_key_or_the_wish_for_none(host):
    """The options are refused before there is a server, so nothing here listens."""
    with pytest.raises(ConfigError, match=f"--host {host} can be reached .* --no-api-key"):
        ServerOptions(host=host)
    assert ServerOptions(host=host, api_key=KEY).keys == (KEY,)
    assert ServerOptions(host=host, no_api_key=True).keys == ()
    with pytest.raises(ConfigError, match="cannot go with"):
        ServerOptions(host=host, api_key=KEY, no_api_key=True)


@pytest.mark.parametrize(
    "command",
    [
        "serve --host 0.0.0.0",
        "serve --host 0.0.0.0 --role decode",
        "route --host 0.0.0.0 --prefill 127.0.0.1:1 --decode 127.0.0.1:2",
        "serve --coordinator 192.0.2.1:7000 --num-hosts 2 --host-rank 0",
    ],
)
def test_no_command_opens_a_socket_beyond_loopback_without_a_key(command, monkeypatch):
    monkeypatch.delenv("INFIRE_API_KEY", raising=False)
    for name in ("bind", "connect"):  # so that a broken guard fails the test, and opens nothing
        monkeypatch.setattr(socket.socket, name, lambda *_: 1 / 0)
    arguments = build_parser().parse_args(command.split())
    with pytest.raises(ConfigError, match="needs a key"):
        arguments.run(arguments)


def test_a_message_over_the_limit_is_refused_and_over_http_before_it_is_sent(served):
    with grpc.insecure_channel(served.address) as channel, pytest.raises(grpc.RpcError) as caught:
        InferenceStub(channel).Generate(pb.GenerateRequest(prompt="x" * MAX_REQUEST_BYTES))
    assert caught.value.code() == grpc.StatusCode.RESOURCE_EXHAUSTED
    with socket.create_connection(("127.0.0.1", int(served.url.rpartition(":")[2])), 60) as raw:
        raw.sendall(b"POST /v1/completions HTTP/1.0\r\nContent-Length: %d\r\n\r\n" % (MAX_REQUEST_BYTES + 1))
        assert b" 413 " in raw.recv(100)


@pytest.mark.parametrize("direct", [False, True], ids=["through the router", "direct"])
def test_the_links_to_and_between_workers_take_the_key_and_tls(
    prefills, decodes, colocated, secure, certificates, fresh_prompt, direct
):
    credentials, prompt = Credentials(KEY, certificates[0]), fresh_prompt(40)
    with (
        Worker(prefills[0], serving=secure) as prefill,
        Worker(
            decodes[0], sources=Sources([prefill.address] * direct, credentials), serving=secure
        ) as decode,
        Front([prefill], [decode], credentials) as front,
    ):
        assert front.client.generate(prompt, PARAMS).outputs == colocated.generate(prompt, PARAMS).outputs


def test_a_worker_with_a_key_turns_away_a_router_and_any_call_without_it(prefills, decodes):
    with Worker(decodes[0], serving={"api_key": KEY}) as decode, stub_of(decode.address) as stub:
        with pytest.raises(ConfigError, match=f"--decode {decode.address}: it wants another key"):
            Front(prefills, [decode], Credentials("another"))
        calls = stub.Decode(iter([])), stub.Supply.future(iter([])), stub.Prefill(worker_pb2.PrefillRequest())
        assert {call.code() for call in calls} == {grpc.StatusCode.UNAUTHENTICATED}


@pytest.mark.grpcurl
@pytest.mark.parametrize("guarded", [False, True], ids=["plain", "key and TLS"])
def test_grpcurl_needs_nothing_but_reflection(serving, secure, certificates, served_llm, guarded):
    server = serving(**secure if guarded else {})
    flags = ["-cacert", certificates[0], "-H", f"authorization: Bearer {KEY}"] if guarded else ["-plaintext"]

    def grpcurl(*words, data=()):
        return subprocess.check_output(["grpcurl", *flags, *data, server.address, *words], text=True)

    assert {"infire.v1.Inference", "grpc.health.v1.Health"} <= set(grpcurl("list").split())
    assert "returns ( stream .infire.v1.GenerateResponse )" in grpcurl("describe")
    request = [
        "-d",
        json.dumps({"prompt": "x", "sampling": {"max_tokens": 4, "seed": 1, "ignore_eos": True}}),
    ]
    whole = json.loads(grpcurl("infire.v1.Inference/Generate", data=request))
    lines = grpcurl("infire.v1.Inference/Stream", data=request)
    deltas = json.loads("[" + lines.replace("\n}\n{", "},{") + "]")
    expected = served_llm.generate("x", PARAMS)
    assert whole["outputs"][0]["text"] == expected.text and len(deltas) == 4
    assert "".join(delta["outputs"][0].get("text", "") for delta in deltas) == expected.text
    if guarded:
        done = subprocess.run(["grpcurl", *flags[:2], server.address, "list"], capture_output=True, text=True)
        assert done.returncode and "needs an API key" in done.stderr
