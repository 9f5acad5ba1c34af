"""The bar and Ctrl-C, over HTTP and over Xet. Xet reads its settings once, so each test has a process."""

import json
import os
import signal
import subprocess
import sys

import pytest

from tests.bundles import contents
from tests.checkpoints import write_checkpoint
from tests.mock_hub import running_hub

REPO = "owner/model"
BARS = """
import contextlib, json, sys, tqdm
from infire_jax import progress

@contextlib.contextmanager
def recorded(description, total):
    with tqdm.tqdm(total=total) as bar:
        yield bar
    bars.append([bar.n, total])

bars, progress.progress = [], recorded
from infire_jax.checkpoint import locate

print(json.dumps([str(locate(sys.argv[1])), bars[-1]]))
"""


@pytest.fixture(params=["http", "xet"])
def hub(tmp_path, monkeypatch, request):
    with running_hub(tmp_path, monkeypatch) as hub:
        hub.xet, hub.folder = request.param == "xet", write_checkpoint(tmp_path / "hub", shards=3)
        hub.push(REPO, hub.folder)
        yield hub


def download(hub):
    """The folder, and where the weights' bar ended with its total."""
    command = [sys.executable, "-c", BARS, REPO]
    done = subprocess.run(command, env=os.environ | hub.environment, capture_output=True, timeout=120)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


@pytest.mark.slow
def test_the_bar_ends_at_the_size_of_what_was_not_in_the_cache(hub, tmp_path):
    shards = sorted(hub.folder.glob("*.safetensors"))
    folder, bar = download(hub)
    assert bar == [sum(shard.stat().st_size for shard in shards)] * 2
    assert contents(tmp_path / folder) == contents(hub.folder)
    assert any("/xorbs/" in path for path in hub.requests) == hub.xet
    shards[0].write_bytes(b"changed" * 1000)
    hub.push(REPO, hub.folder)
    assert download(hub)[1] == [7000, 7000]


@pytest.mark.parametrize(
    "command, status",
    [(["inspect"], 130), (["serve", "--grpc-port=0", "--http-port=0", "--model"], 0)],
    ids=["inspect", "serve"],
)
@pytest.mark.slow
def test_ctrl_c_ends_a_stalled_download_and_the_next_run_completes_it(hub, tmp_path, command, status):
    assert interrupted(hub, *command, REPO) == status
    hub.stalls = False
    assert contents(tmp_path / download(hub)[0]) == contents(hub.folder)


def interrupted(hub, *arguments):
    """The Hub sends no further byte, so a command that waits for its download never ends."""
    hub.stalls, command = True, [sys.executable, "-m", "infire_serve.cli", *arguments]
    with subprocess.Popen(
        command, env=os.environ | hub.environment, stderr=subprocess.PIPE, text=True
    ) as run:
        try:
            assert hub.stalled.wait(120)
            run.send_signal(signal.SIGINT)
            errors = run.communicate(timeout=60)[1]
        finally:
            run.kill()
    assert [line for line in errors.splitlines() if " INFO " not in line and "Downloading" not in line] == []
    assert list(hub.cache.rglob("*.incomplete")) == []
    return run.returncode
