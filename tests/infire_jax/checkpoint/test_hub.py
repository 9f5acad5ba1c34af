"""The real Hub client, against a small Hub on loopback that serves folders."""

import hashlib
import http.server
import json
import shutil
import threading
import urllib.parse

import pytest
from huggingface_hub import constants

from infire_jax import CheckpointError, compress, verify
from infire_jax.checkpoint import locate
from tests.bundles import MANIFEST, contents
from tests.checkpoints import edit_json, write_checkpoint

COMMIT = "c0ffee" + "0" * 34
REPO = "owner/model"


class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        path = urllib.parse.unquote(urllib.parse.urlsplit(self.path).path)
        api, files = f"/api/models/{REPO}", contents(self.server.folder)
        name = path.removeprefix(f"/{REPO}/resolve/{COMMIT}/")
        if REPO not in path:
            self.reply(401, error="RepoNotFound")
        elif path.startswith(f"{api}/tree/"):
            tree = [
                {"type": "file", "path": name, "size": len(data), "oid": hashlib.sha1(data).hexdigest()}
                for name, data in files.items()
            ]
            self.reply(200, json.dumps(tree).encode())
        elif path.startswith(api):
            self.reply(200, json.dumps({"id": REPO, "sha": COMMIT}).encode())
        elif self.server.gated:
            self.reply(403, error="GatedRepo")
        elif name in files:
            self.reply(200, files[name])
        else:
            self.reply(404, error="EntryNotFound")

    do_HEAD = do_GET

    def reply(self, status, body=b"", error=""):
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        self.send_header("ETag", hashlib.sha1(body).hexdigest())
        self.send_header("X-Repo-Commit", COMMIT)
        self.send_header("X-Error-Code", error)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.folder, server.gated = write_checkpoint(tmp_path / "hub", shards=2), False
        endpoint = f"http://127.0.0.1:{server.server_port}"
        settings = {
            "ENDPOINT": endpoint,
            "HUGGINGFACE_CO_URL_TEMPLATE": endpoint + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(tmp_path / "cache"),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
            "HF_HUB_DISABLE_TELEMETRY": True,
        }
        for name, value in settings.items():
            monkeypatch.setattr(constants, name, value)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def test_a_local_folder_is_taken_as_it_is(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    assert locate(tmp_path) == locate(str(tmp_path)) == locate("~") == tmp_path


def test_only_the_needed_files_are_downloaded(hub, capsys):
    needed = contents(hub.folder)
    (hub.folder / "onnx").mkdir()
    for name in ("consolidated.safetensors", "pytorch_model.bin", "modeling.py", "onnx/config.json"):
        (hub.folder / name).write_text(name)
    small = {name: data for name, data in needed.items() if not name.endswith(".safetensors")}
    assert contents(locate(REPO, weights=False)) == small
    assert contents(locate(REPO)) == needed
    assert "\r" not in capsys.readouterr().err


def test_named_chat_templates_are_downloaded_and_code_only_for_a_copy(hub, tmp_path):
    (hub.folder / "additional_chat_templates").mkdir()
    (hub.folder / "additional_chat_templates/default.jinja").write_text("template")
    edit_json(hub.folder / "config.json", auto_map={"AutoModel": "modeling.Model"})
    needed = contents(hub.folder)
    (hub.folder / "modeling.py").write_text("code")
    assert contents(locate(REPO)) == needed
    assert verify(compress(REPO, tmp_path / "bundle").folder, against=hub.folder).tensors == 21


@pytest.mark.parametrize("listing", ["kept", "absent, as older clients leave it"])
def test_the_cache_serves_offline(hub, monkeypatch, listing):
    folder = locate(REPO)
    if listing != "kept":
        shutil.rmtree(folder.parents[1] / "trees")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert locate(REPO) == folder


def test_the_cache_serves_when_the_hub_is_down(hub):
    folder = locate(REPO)
    hub.shutdown()
    hub.server_close()
    assert locate(REPO) == folder
    with pytest.raises(CheckpointError, match=r"owner/other .* cannot be reached"):
        locate("owner/other")


def test_offline_without_the_weights_says_so(hub, monkeypatch):
    locate(REPO, weights=False)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(CheckpointError, match=r"owner/model .* HF_HUB_OFFLINE"):
        locate(REPO)


@pytest.mark.parametrize(
    "model, message",
    [
        ("owner/other", "owner/other is not a folder, and Hugging Face has no such model"),
        ("/no/such/folder", "/no/such/folder is not a folder, and not a Hugging Face id"),
        ("x" * 5000, "not a Hugging Face id"),
        ("", "name is empty"),
        (__file__, "is a file; give the folder"),
    ],
    ids=range(5),
)
def test_a_wrong_name_gives_one_message(hub, model, message):
    with pytest.raises(CheckpointError, match=message):
        locate(model)


def test_a_gated_model_says_how_to_get_access(hub):
    hub.gated = True
    with pytest.raises(CheckpointError, match=r"owner/model is gated.*hf auth login"):
        locate(REPO)


def test_a_pickle_is_refused_and_not_downloaded(hub, tmp_path):
    for path in hub.folder.glob("model*"):
        path.unlink()
    (hub.folder / "pytorch_model.bin").write_text("pickle")
    with pytest.raises(CheckpointError, match="owner/model has its weights only as a pickle"):
        locate(REPO)
    assert b"pickle" not in contents(tmp_path / "cache").values()


def test_a_shard_that_the_hub_lacks_is_named(hub):
    (hub.folder / "model-00002-of-00002.safetensors").unlink()
    with pytest.raises(CheckpointError, match=r"lacks a file.*model-00002-of-00002\.safetensors"):
        locate(REPO)


def test_a_bundle_comes_from_the_hub(hub, tmp_path, monkeypatch):
    model, hub.folder = hub.folder, compress(hub.folder, tmp_path / "bundle").folder
    assert not (locate(REPO, weights=False) / "weights").exists()
    assert contents(locate(REPO)) == contents(hub.folder)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert verify(REPO, against=model).tensors == 21


def test_a_bundle_on_the_hub_without_its_manifest_says_so(hub, tmp_path):
    hub.folder = compress(hub.folder, tmp_path / "bundle").folder
    (hub.folder / MANIFEST).unlink()
    with pytest.raises(CheckpointError, match=f"{MANIFEST} is missing"):
        locate(REPO)
