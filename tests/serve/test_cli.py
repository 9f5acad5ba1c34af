import dataclasses
import io
import json
import logging
import signal
import subprocess
import sys

import pytest

from infire_jax import Client, SamplingParams
from infire_jax.engine.config import EngineConfig
from serve.cli import build_parser, main
from serve.engine_flags import engine_options, flag
from tests.front_doors import SIZES

INFIRE = [sys.executable, "-m", "serve.cli"]
SEEDED = ["--max-tokens", "8", "--seed", "3", "--temperature", "0.7"]
PARAMS = SamplingParams(max_tokens=8, seed=3, temperature=0.7)


@pytest.fixture
def infire(capsys, monkeypatch):
    """Runs the command in this process, and gives its status, output and errors."""
    for name in ("handlers", "level", "propagate"):  # the command sets these, and other tests read logs
        monkeypatch.setattr(
            logging.getLogger("infire_jax"), name, getattr(logging.getLogger("infire_jax"), name)
        )
    handlers = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)}

    def run(*arguments):
        try:
            status = main([str(argument) for argument in arguments])
        except SystemExit as stop:
            status = stop.code
        return status, *capsys.readouterr()

    yield run
    for number, handler in handlers.items():
        signal.signal(number, handler)


def test_generate_prints_the_reply_to_a_chat_and_nothing_else(infire, served_model, served_llm):
    expected = served_llm.chat([{"role": "user", "content": "Hello"}], PARAMS).text
    sizes = [f"{flag(name)}={value}" for name, value in SIZES.items()]
    status, output, _ = infire("generate", "Hello", "--model", served_model, *SEEDED, *sizes)
    assert (status, output) == (0, expected + "\n")


def test_generate_takes_a_raw_prompt_from_its_input_to_a_server(
    infire, served_address, served_llm, monkeypatch
):
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO("\ufeffOlá".encode())))
    status, output, _ = infire("generate", "-", "--raw", "--json", "--server", served_address, *SEEDED)
    expected = served_llm.generate("Olá", PARAMS)
    assert status == 0
    assert json.loads(output) == {
        "text": expected.text,
        "token_ids": expected.token_ids,
        "finish_reason": expected.finish_reason,
        "seed": 3,
        "usage": dataclasses.asdict(expected.usage),
    }


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "required: COMMAND"),
        (["generate"], "required: PROMPT"),
        (["generate", ""], "the prompt is empty"),
        (["generate", "caf\udce9"], "not valid Unicode"),
        (["generate", "x", "--temperature", "nan"], "temperature"),
        (["generate", "x", "--max-tokens", "-1"], "max_tokens"),
        (["generate", "x", "--max-tokens", "many"], "--max-tokens"),
        (["generate", "x", "--max-num-seqs", "0"], "max_num_seqs"),
        (["generate", "x", "--weights", "int4"], "--weights"),
        (["generate", "x", "--model", "./no/such/folder"], "no/such/folder"),
        (["generate", "x", "--server", "localhost"], "HOST:PORT"),
        (["generate", "x", "--server", "localhost:1", "--model", "m"], "--model has no effect with --server"),
        (["serve", "--grpc-port", "70000"], "70000"),
        (["serve", "--role", "decode", "--coordinator", "localhost:1"], "cannot go with --coordinator"),
        (["serve", "--kv-compression", "on"], "needs --role prefill"),
        (["route", "--prefill", "localhost:1"], "required: --decode"),
        (["route", "--prefill", "localhost", "--decode", "localhost:1"], "HOST:PORT"),
        (["route", "--prefill", "localhost:1", "--decode", "localhost:1"], "named twice"),
        (["route", "--prefill=localhost:1", "--decode=localhost:2", "--max-open-requests=0"], "at least 1"),
        (["serve", "--grpc-port", "0", "--http-port", "0", "--model", "./no/such/folder"], "no/such/folder"),
    ],
)
def test_a_mistake_gets_one_message_and_a_failing_status(infire, arguments, message):
    status, output, errors = infire(*arguments)
    [line] = [line for line in errors.splitlines() if " INFO " not in line]
    assert (status in (1, 2), output) == (True, "")
    assert message in line


def test_route_names_a_server_that_is_no_worker(infire, served_address, prefills):
    workers = ["--prefill", prefills[0].address, "--decode", served_address]
    status, _, errors = infire("route", "--grpc-port", "0", "--http-port", "0", *workers)
    assert status == 1 and f"error: --decode {served_address}: it is no worker" in errors


def test_a_busy_port_is_found_before_the_model(infire, served_address):
    status, _, errors = infire("serve", "--grpc-port", served_address.split(":")[1], "--model", "./no/such")
    assert (status, errors) == (
        1,
        f"infire: error: cannot listen on {served_address}: Address already in use\n",
    )


@pytest.mark.parametrize("command", [["generate", "x"], ["serve"]])
def test_engine_flags_become_the_engine_s_options(command):
    arguments = build_parser().parse_args([*command, "--weights", "dense", "--tensor-parallel-size", "2"])
    assert EngineConfig(**engine_options(arguments)) == EngineConfig(weights="dense", tensor_parallel_size=2)


def test_help_imports_nothing_heavy():
    command = [sys.executable, "-X", "importtime", *INFIRE[1:], "generate", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.split("|")[-1].strip() for line in done.stderr.splitlines()}
    assert "--max-model-len N" in done.stdout
    assert imported & {"argparse", "jax", "grpc", "tokenizers"} == {"argparse"}


def test_a_closed_pipe_ends_generate_quietly(served_address):
    command = [*INFIRE, "generate", "x", "--server", served_address]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        process.stdout.close()
        assert (process.stderr.read(), process.wait()) == (b"", 141)


@pytest.mark.slow
@pytest.mark.parametrize(("number", "moment"), [(signal.SIGTERM, "ready:"), (signal.SIGINT, "listening on")])
def test_serve_answers_once_ready_and_stops_cleanly_on_a_signal(tiny_model, number, moment):
    sizes = ["--max-num-seqs", "1", "--max-model-len", "32"]
    command = [*INFIRE, "serve", "--model", tiny_model, "--grpc-port", "0", "--http-port", "0", *sizes]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        try:
            line = next(line for line in process.stderr if moment in line)
            if moment == "ready:":
                with Client(line.split()[-1]) as client:
                    assert len(client.generate("x", SamplingParams(max_tokens=1)).token_ids) == 1
            process.send_signal(number)
            output, errors = process.communicate(timeout=120)
        finally:
            process.kill()
    assert (process.returncode, output) == (0, "")
    assert "Traceback" not in errors
