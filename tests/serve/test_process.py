"""`infire serve` as a process of its own, where nothing has been compiled before it starts."""

import json
import signal
import subprocess
import sys
import urllib.request
from pathlib import Path

import pytest

from infire_jax import Client, InvalidRequest, SamplingParams, Unavailable
from tests.checkpoints import write_checkpoint
from tests.probes import fetch, health_of, metrics_of
from tests.reference import random_prompts
from tests.workers import Process, eventually

pytestmark = pytest.mark.slow

CONTEXT = 65536
SIZES = {"max_num_seqs": 8, "max_num_batched_tokens": 32, "kv_cache_tokens": CONTEXT}
SETTINGS = (
    {"temperature": 0},
    {"top_k": 5},
    {"temperature": 0, "logprobs": 3},
    {"top_k": 5, "logprobs": 20, "prompt_logprobs": 1},
    {"top_p": 0.5, "min_p": 0.1, "repetition_penalty": 1.2, "logit_bias": dict.fromkeys(range(300), 1)},
    {"regex": "[a-z]{40}", "presence_penalty": 1, "logprobs": 0, "ignore_eos": False},
    {"json_schema": {"type": "object"}, "temperature": 0, "ignore_eos": False},
)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    shape = {"hidden_size": 96, "num_attention_heads": 6, "num_key_value_heads": 3, "num_hidden_layers": 1}
    return write_checkpoint(tmp_path_factory.mktemp("process"), max_position_embeddings=CONTEXT, **shape)


@pytest.fixture(scope="module")
def server(model, tmp_path_factory):
    with Process(tmp_path_factory.mktemp("logs") / "log", "serve", model=model, **SIZES) as process:
        yield process.wait_until_ready()


def assert_compiles_nothing(server):
    """The replies differ in length, so a batch of 8 shrinks through every size."""
    at_ready, prompts = metrics_of(server)["compilations_total"], random_prompts(1, 17, 129, 1, 17, 1, 16, 1)
    with Client(server.address) as client:
        for settings in SETTINGS:
            each = [SamplingParams(**{"max_tokens": 20 - i, "ignore_eos": True} | settings) for i in range(8)]
            client.generate(prompts, each)
            client.generate(prompts[:3], each[:3])
        client.generate(prompts[2], SamplingParams(max_tokens=0, prompt_logprobs=0))
    assert 0 < at_ready == metrics_of(server)["compilations_total"]


def test_nothing_is_compiled_after_ready(server):
    assert_compiles_nothing(server)


def test_nothing_is_compiled_after_ready_on_three_devices(model, tmp_path):
    with Process(tmp_path / "log", "serve", model=model, tensor_parallel_size=3, **SIZES) as process:
        assert_compiles_nothing(process.wait_until_ready())


def test_a_short_soak(server):
    command = [
        sys.executable,
        Path(__file__).parents[2] / "scripts" / "soak.py",
        "--server",
        server.address,
        "--url",
        server.url,
    ]
    output = subprocess.check_output([*command, "--requests=50"], text=True)
    assert "40 valid" in output and "no faults" in output


def test_the_log_names_requests_and_never_quotes_them(server):
    body = {"prompt": "a secret", "max_tokens": 2, "ignore_eos": True, "request_id": "mine"}
    assert fetch(f"{server.url}/v1/completions", body)[0] == 200
    status, text = fetch(f"{server.url}/v1/completions", body | {"n": "a secret"})
    assert status == 400 and "a secret" in text
    with Client(server.address) as client, pytest.raises(InvalidRequest, match="a secret"):
        client.generate("x", SamplingParams(regex="(a secret"))
    eventually(lambda: server.log.read_text().rstrip().endswith("INVALID_ARGUMENT"))
    log = server.log.read_text()
    assert "request mine: length after" in log and "a secret" not in log


def test_sigterm_lets_requests_finish_until_a_second_signal_ends_the_rest(server):
    body = {"prompt": "x", "max_tokens": CONTEXT - 100, "ignore_eos": True, "stream": True}
    request = urllib.request.Request(f"{server.url}/v1/completions", json.dumps(body).encode())
    with Client(server.address) as client, urllib.request.urlopen(request) as endless:
        next(stream := client.stream("x", SamplingParams(max_tokens=200, ignore_eos=True)))
        server.child.terminate()
        eventually(lambda: health_of(server) is False)
        with pytest.raises(Unavailable, match="shutting down"):
            client.generate("x")
        assert len(list(stream)) == 199
        server.child.send_signal(signal.SIGINT)
        assert b"shut down before the request had finished" in endless.read()
    assert server.child.wait(60) == 0 and "Traceback" not in server.log.read_text()
