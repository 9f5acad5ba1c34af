"""Each limit of a server, from just below and just above, in a process with a cap on its memory."""

import http.client
import json
import resource

import grpc
import psutil
import pytest

from infire_jax.rpc import inference_pb2 as pb
from infire_jax.rpc.inference_pb2_grpc import InferenceStub
from tests.checkpoints import write_checkpoint
from tests.probes import fetch, metrics_of
from tests.workers import Process

pytestmark = pytest.mark.slow

CONTEXT, MESSAGE_BYTES, SPARE_MEMORY = 2048, 8 * 2**20, 2**30
# It writes the last message alone, so that any number of them fits in the context.
TEMPLATE = "{{ messages[-1].content }}"


def padded(size):
    body = {"prompt": "x", "max_tokens": 1, "metadata": {"note": ""}}
    return body | {"metadata": {"note": " " * (size - len(json.dumps(body)))}}


LIMITS = {
    "bytes of a body": (MESSAGE_BYTES, padded),
    "tokens in the context": (CONTEXT, lambda size: {"prompt": [1] * (size - 1)}),
    "messages": (
        16_384,
        lambda size: {
            "messages": [{"role": "user", "content": ""}] * (size - 1) + [{"role": "user", "content": "x"}]
        },
    ),
    "samples": (128, lambda size: {"n": size}),
    "prompts": (2048, lambda size: {"prompt": ["x"] * size}),
    "choices": (16, lambda size: {"prompt": ["x"] * size, "n": 128}),
    "stop strings": (64, lambda size: {"stop": ["y" * 256] * size}),
    "characters of a stop string": (256, lambda size: {"stop": "y" * size}),
    "stop ids": (1024, lambda size: {"stop_token_ids": list(range(size))}),
    "biases": (1024, lambda size: {"logit_bias": dict.fromkeys(range(size), 1)}),
    "likeliest tokens": (20, lambda size: {"logprobs": size}),
    "characters of an id": (128, lambda size: {"request_id": "i" * size}),
    "characters of a session": (128, lambda size: {"session_id": "s" * size}),
    "tokens in a reply": (
        1048,
        lambda size: {
            "prompt": ["x" * 1000] * 16,
            "add_special_tokens": False,
            "n": 128,
            "echo": True,
            "max_tokens": size,
            "stop_token_ids": [5],
            "temperature": 0,
            "logit_bias": {5: 100},
        },
    ),
    "log-probabilities in a reply": (
        390,
        lambda size: {"prompt": [1] * size, "n": 128, "echo": True, "logprobs": 20, "max_tokens": 0},
    ),
}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("limits")
    model = write_checkpoint(
        folder / "model", num_hidden_layers=1, vocab_size=1280, max_position_embeddings=CONTEXT
    )
    (folder / "template").write_text(TEMPLATE)
    options = {
        "model": model,
        "chat_template": folder / "template",
        "max_num_seqs": 8,
        "kv_cache_tokens": 8192,
    }
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MALLOC_ARENA_MAX", "2")  # or each new thread reserves addresses that it never uses
        process = Process(folder / "log", "serve", **options)
    with process:
        process.wait_until_ready()
        cap = psutil.Process(process.child.pid).memory_info().vms + SPARE_MEMORY
        resource.prlimit(process.child.pid, resource.RLIMIT_AS, (cap, cap))
        yield process
        assert "Traceback" not in process.log.read_text()


def status_of(server, fields):
    chat = "messages" in fields
    body = {"max_tokens": 1, **({} if chat else {"prompt": "x"}), **fields}
    return fetch(f"{server.url}/v1/{'chat/' * chat}completions", body)[0]


def requests_begun(server):
    return sum(
        value for name, value in metrics_of(server).items() if name.startswith("request_success_total")
    )


@pytest.mark.parametrize("name", LIMITS)
def test_a_request_at_a_limit_is_served_and_one_past_it_never_reaches_the_engine(server, name):
    most, fields = LIMITS[name]
    assert status_of(server, fields(most)) == 200
    before = requests_begun(server)
    assert status_of(server, fields(most + 1)) == (413 if fields is padded else 400)
    assert requests_begun(server) == before


def test_a_body_of_unknown_length_is_cut_off_at_the_limit(server):
    connection = http.client.HTTPConnection(server.url.removeprefix("http://"))
    connection.request("POST", "/v1/completions", iter([b" " * 2**20] * 9))
    assert connection.getresponse().status == 413
    connection.close()


def test_a_grpc_message_at_the_limit_is_read_and_one_past_it_is_not(server):
    with grpc.insecure_channel(server.address) as channel:
        calls = [
            InferenceStub(channel).Generate.future(pb.GenerateRequest(prompt="x" * size))
            for size in (MESSAGE_BYTES - 5, MESSAGE_BYTES - 4)
        ]
        assert "the prompt is too long" in calls[0].details()
        assert calls[1].code() == grpc.StatusCode.RESOURCE_EXHAUSTED
