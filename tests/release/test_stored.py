"""What users stored with a release opens whole in every later one. record.py made the files."""

import hashlib
import json
import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file

import infire_jax
from infire_jax.engine.config import EngineConfig
from infire_jax.engine.startup.placement import sharding_of
from infire_jax.kernels import tuning_file
from infire_serve.cli import main
from tests.bundles import contents
from tests.release.record import described, tuned_devices

SMALL = {"max_num_seqs": 1, "max_model_len": 64, "kv_cache_tokens": 64}


def test_a_bundle_verifies_and_exports_the_files_of_its_source(release, expected, tmp_path):
    assert main(["verify", str(release / "bundle")]) == 0
    infire_jax.export(release / "bundle", tmp_path)
    digests = {name: hashlib.sha256(data).hexdigest() for name, data in contents(tmp_path).items()}
    assert digests == expected["source_sha256"]


def error(llm, expected, name):
    """BF16 activations against float32 in transformers and PEFT."""
    result = llm.generate(expected["prompt"], infire_jax.SamplingParams(max_tokens=0, prompt_logprobs=0))
    return np.abs(np.subtract(result.prompt_logprobs[1:], expected["logprobs"][name])).mean()


def test_a_bundle_runs_as_its_planned_sharding_file_says(release, expected):
    with infire_jax.LLM(release / "bundle", sharding=release / "sharding/planned.toml", **SMALL) as llm:
        assert [(len(stage.devices), len(stage.layers)) for stage in llm.stages()] == [(1, 1), (1, 1)]
        assert error(llm, expected, "bundle") < 0.05


def test_an_adapter_is_served_as_peft_ran_it(release, expected):
    with infire_jax.LLM(release / "bundle", lora=release / "adapter", **SMALL) as llm:
        assert error(llm, expected, "adapter") < 0.05
        assert error(llm, expected, "bundle") > 0.5


def test_a_stopped_run_resumes_to_the_adapter_that_the_release_trained(release, expected, tmp_path, capsys):
    output = shutil.copytree(release / "stopped", tmp_path / "run")
    files = ["--model", str(release / "bundle"), "-i", str(release / "chats.jsonl"), "-o", str(output)]
    assert main(["finetune", *files, *expected["training_flags"], "--json"]) == 0
    printed = capsys.readouterr()
    assert "resuming after step 3" in printed.err
    whole = json.loads((release / "adapter/checkpoints/6/run/metadata").read_bytes())
    assert json.loads(printed.out)["losses"][:3] == whole["losses"][:3]
    ours, theirs = (load_file(each / "adapter_model.safetensors") for each in (output, release / "adapter"))
    assert ours.keys() == theirs.keys()
    for a in (name for name in theirs if "lora_A" in name):
        found, wanted = (each[a.replace("lora_A", "lora_B")] @ each[a] for each in (ours, theirs))
        # Another processor sums in another order.
        np.testing.assert_allclose(found, wanted, atol=0.05 * np.abs(wanted).max())


@pytest.mark.parametrize("name", ["rows.jsonl", "rows.csv", "rows.txt"])
def test_a_batch_job_resumes_and_keeps_every_line(release, expected, name, served_address, tmp_path):
    *earlier, last = (release / f"batch/{name}.out").read_bytes().splitlines(keepends=True)
    output = tmp_path / "out.jsonl"
    files = ["-i", str(release / "batch" / name), "-o", str(output)]

    def resumed(lines):
        output.write_bytes(b"".join(lines))
        assert main(["batch", *files, *expected["batch_flags"], "--server", served_address]) == 0
        return output.read_bytes().splitlines(keepends=True)

    assert resumed([*earlier, last]) == [*earlier, last]
    *kept, new = resumed(earlier)
    assert kept == earlier
    new, last = json.loads(new), json.loads(last)
    assert (new["id"], new["custom_id"], new["error"]) == (last["id"], last["custom_id"], None)


def test_the_sharding_files_mean_what_they_meant(release, expected):
    files = (release / "sharding").iterdir()
    found = {path.name: described(sharding_of(EngineConfig(sharding=path))) for path in files}
    assert found == expected["shardings"]


@pytest.mark.parametrize("kind", ["cpu", "gpu"])
def test_every_tuned_choice_is_found_and_used(release, expected, kind, tmp_path, monkeypatch):
    backend, device = tuned_devices()[kind]
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(tuning_file, "device_kind", lambda device: device.device_kind)
    shutil.copytree(release / "tuning", tmp_path / "infire-jax/tuning")
    stored = json.loads((release / "tuning" / expected["tuning"][kind]).read_bytes())
    shapes = {tuning_file.parse_key(key)[0] for key in stored}
    tuned = tuning_file.apply(tuning_file.path_for(backend, device, "unweight"), backend, shapes)
    assert len(stored) == 12
    assert {key: str(tuned.choice(*tuning_file.parse_key(key))) for key in stored} == stored
