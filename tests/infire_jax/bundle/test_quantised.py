"""Bundles of FP8 and MXFP4 checkpoints. Version 1 holds them: it Huffman-codes the bytes of any dtype."""

import contextlib
import json

import numpy as np
import pytest

from infire_jax import LLM, SamplingParams, compress, export, inspect, verify
from infire_jax.checkpoint import locate, open_tensors
from tests.bundles import MANIFEST, contents, write_safetensors
from tests.checkpoints import write_checkpoint, write_files
from tests.mixtures import write_mixture
from tests.quantised import E4M3, MXFP4, fp8_config, is_projection, to_fp8, to_mxfp4

REAL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PARAMS = SamplingParams(max_tokens=0, prompt_logprobs=0)


def tensors_of(model):
    with contextlib.closing(open_tensors(locate(model))) as source:
        return {name: source.read(name) for name in source.infos}


def share(inspection, chosen):
    """What a bundle keeps of the bytes of the chosen tensors."""
    reports = [report for report in inspection.tensors if chosen(report.name)]
    return sum(report.bundle_bytes for report in reports) / sum(report.nbytes for report in reports)


@pytest.fixture(scope="module", params=["FP8", "MXFP4"])
def model(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    if request.param == "FP8":
        plain, quantization = write_checkpoint(folder / "plain", num_hidden_layers=1), fp8_config((32, 32))
        tensors, _ = to_fp8(tensors_of(plain), (32, 32))
    else:
        plain, quantization = write_mixture(folder / "plain", "llama4_text", published=False), MXFP4
        tensors, _ = to_mxfp4(tensors_of(plain))
    assert any(name.endswith(("_scale_inv", "_scales")) for name in tensors)
    config = json.loads((plain / "config.json").read_bytes()) | {"quantization_config": quantization}
    return write_files(folder / "model", config, tensors, shards=2)


def test_every_file_comes_back_from_a_bundle_that_the_first_release_reads(model, bundle, tmp_path):
    assert json.loads((bundle / MANIFEST).read_bytes())["version"] == 1
    verify(bundle, against=model)
    export(bundle, tmp_path)
    assert contents(tmp_path) == contents(model)
    assert share(inspect(bundle), lambda name: name.endswith(("_proj.weight", "_scales"))) < 0.98


@pytest.mark.slow
def test_a_bundle_and_its_source_give_identical_logits(model, bundle):
    def scores(folder):
        with LLM(folder, max_num_seqs=1, max_model_len=32, kv_cache_tokens=32) as llm:
            return llm.generate([list(range(16))], PARAMS)[0].prompt_logprobs

    expected = scores(model)
    assert len(set(expected)) == 16 and scores(bundle) == expected


@pytest.mark.slow
def test_real_weights_in_fp8_shrink_by_at_least_twelve_percent(tmp_path):
    """They are rounded as published ones are: the largest of each 128 x 128 becomes the largest code."""
    tensors = tensors_of(REAL)
    for name in list(filter(is_projection, tensors)):
        rows, columns = tensors[name].shape
        padded = np.pad(tensors[name].astype(np.float32), ((0, -rows % 128), (0, -columns % 128)))
        blocks = padded.reshape(len(padded) // 128, 128, -1, 128)
        scales = np.abs(blocks).max(axis=(1, 3)) / 448
        codes = (blocks / scales[:, None, :, None]).reshape(padded.shape)[:rows, :columns]
        tensors[name], tensors[f"{name}_scale_inv"] = codes.astype(E4M3, order="C"), scales
    model = write_safetensors(tmp_path / "model/model.safetensors", tensors)
    whole = compress(model, tmp_path / "bundle").ratio
    verify(tmp_path / "bundle", against=model)
    alone = share(inspect(tmp_path / "bundle"), is_projection)
    print(f"the bundle has {whole:.1%} of all bytes, and {alone:.1%} of the FP8 tensors' with their scales")
    assert max(whole, alone) <= 0.88


@pytest.mark.slow
def test_the_scales_of_real_weights_in_mxfp4_shrink_to_under_a_quarter(tmp_path):
    tensors = tensors_of(REAL)
    experts = np.stack([tensors[f"model.layers.{layer}.mlp.up_proj.weight"].T for layer in (3, 15, 27)])
    packed, _ = to_mxfp4({"experts.down_proj": experts})
    found = inspect(write_safetensors(tmp_path / "model.safetensors", packed))
    whole, scales = (share(found, lambda name, end=end: name.endswith(end)) for end in ("", "_scales"))
    print(f"a bundle has {whole:.1%} of the MXFP4 tensors' bytes, and {scales:.1%} of their scales'")
    assert scales < 0.25 and whole < 0.96
