import json
import subprocess
import sys

import pytest

from infire_serve.cli import main
from infire_serve.engine_flags import flag
from tests.entry_points import CONTEXT, SIZES, local_server

SMALL = ["--rounds=2", "--max-tokens=4", "--prompt-tokens=16", "--context=32", "--requests=2"]
SMALL += ["--load-requests=3", "--load-prompt-tokens=8"]


@pytest.fixture
def bench(capsys):
    return lambda *flags: (main(["bench", *SMALL, *map(str, flags)]), *capsys.readouterr())


def test_a_server_gets_the_requests_that_the_report_names(bench, served_llm, served_model, tmp_path):
    engine = served_llm._text_engine.engine
    before = engine.stats()
    with local_server(api_key="secret") as server:
        server.serve(served_llm._text_engine)
        flags = ["--server", server.address, "--workloads", "decode", "prefill", "batch", "load"]
        assert "refused" in bench(*flags)[2]
        status, output, _ = bench(
            *flags, "--api-key=secret", "--rate", 50, 100, "--json", "--plot", tmp_path / "a.svg"
        )
    report, after = json.loads(output), engine.stats()
    assert (status, report["model"]) == (0, str(served_model))
    assert [row["name"] for row in report["workloads"]] == ["decode", "prefill", "batch"]
    assert [row["requests_per_second"] for row in report["load"]] == [50, 100]
    assert all(0 < row["first_token_ms"]["p50"] <= row["first_token_ms"]["p99"] for row in report["load"])
    assert after.prefix_cache_queries - before.prefix_cache_queries == 3 * (16 + 16 + 2 * 16) + 2 * 3 * 8
    assert after.prefix_cache_hits == before.prefix_cache_hits
    assert "100 requests/s: p50" in (tmp_path / "a.svg").read_text()


def test_a_load_finds_a_rate_of_its_own(bench, served_address):
    status, output, _ = bench("--server", served_address, "--workloads", "load")
    _, _, header, row = output.splitlines()
    assert status == 0 and "between tokens p50" in header and row.split()[1:4] == ["3", "8", "4"]


def test_a_model_in_this_process_gets_a_table(bench, served_model):
    sizes = [f"{flag(name)}={value}" for name, value in SIZES.items()]
    status, output, _ = bench("--model", served_model, *sizes, "--workloads", "prefill")
    title, _, _, row = output.splitlines()
    name, *counts, median, least, most = row.split()
    assert (status, name, counts) == (0, "prefill", ["1", "16", "1"]) and "unweight weights" in title
    assert 0 < float(least) <= float(median) <= float(most)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--max-tokens=1"], "--max-tokens must be at least 2"),
        (["--rate=nan"], "--rate must be a finite number"),
        (["--rate=1", "--workloads=decode"], "--rate has no effect"),
        (["--plot=speed.txt"], "must end in .png"),
        (["--plot=no/such/speed.png"], "there is no folder no/such"),
        (["--weights=dense"], "--weights has no effect with --server"),
        (["--workloads=context", f"--context={CONTEXT}"], f"but max_model_len is {CONTEXT}"),
    ],
)
def test_a_mistake_gets_one_message(bench, served_address, flags, message):
    status, output, errors = bench("--server", served_address, *flags)
    assert (status, output, errors.count("\n")) == (1, "", 1) and message in errors


def test_measuring_a_server_needs_no_jax():
    code = "import sys, infire_jax.bench.suite; sys.exit('jax' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
