import os

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from infire_jax import LLM, CheckpointError, SamplingParams
from tests.checkpoints import edit_json, write_checkpoint
from tests.mixtures import write_mixture

UP = "model.layers.1.mlp.up_proj.weight"
SIZES = {"max_num_seqs": 2, "max_num_batched_tokens": 16}


def rewrite(model, change):
    tensors = load_file(model / "model.safetensors")
    change(tensors)
    save_file(tensors, model / "model.safetensors")


def scores(model):
    with LLM(model, **SIZES) as llm:
        return llm.generate("Hello there", SamplingParams(max_tokens=0, prompt_logprobs=0)).prompt_logprobs


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda tensors: tensors.pop(UP), f"lacks the tensor {UP}"),
        (lambda tensors: tensors.update({UP: tensors[UP][:-1]}), rf"{UP} has the shape \(255, 128\)"),
        (lambda tensors: tensors.update({UP: tensors[UP].astype(np.int8)}), f"{UP} is I8"),
    ],
)
def test_a_faulty_tensor_is_named(tmp_path, change, message):
    rewrite(write_checkpoint(tmp_path), change)
    with pytest.raises(CheckpointError, match=message):
        LLM(tmp_path)


def test_a_truncated_file_is_named(tmp_path):
    file = write_checkpoint(tmp_path) / "model.safetensors"
    os.truncate(file, file.stat().st_size - 10)
    with pytest.raises(CheckpointError, match=r"model\.safetensors"):
        LLM(tmp_path)


def test_an_untied_model_without_a_head_is_refused(tmp_path):
    edit_json(write_checkpoint(tmp_path, tie_word_embeddings=True) / "config.json", tie_word_embeddings=False)
    with pytest.raises(CheckpointError, match=r"lacks the tensor lm_head\.weight"):
        LLM(tmp_path)


def test_a_tied_matrix_may_be_stored_under_either_name_or_both(tmp_path):
    expected = scores(write_checkpoint(tmp_path, tie_word_embeddings=True))
    rewrite(
        tmp_path,
        lambda tensors: tensors.update({"lm_head.weight": tensors["model.embed_tokens.weight"].copy()}),
    )
    assert scores(tmp_path) == expected
    rewrite(tmp_path, lambda tensors: tensors.pop("model.embed_tokens.weight"))
    assert scores(tmp_path) == expected


def test_a_tensor_that_the_config_has_no_use_for_is_reported(tmp_path, caplog):
    edit_json(write_checkpoint(tmp_path, mlp_bias=True) / "config.json", mlp_bias=False)
    LLM(tmp_path, **SIZES).close()
    assert "no use for the tensor model.layers.0.mlp." in caplog.text


def test_weights_that_give_nan_fail_only_the_requests_that_meet_them(tmp_path):
    rewrite(write_checkpoint(tmp_path), lambda tensors: tensors["model.embed_tokens.weight"][7].fill(np.nan))
    with LLM(tmp_path, **SIZES) as llm:
        for temperature in (0, 1):
            with pytest.raises(CheckpointError, match="NaN"):
                llm.generate([[1, 7, 3]], SamplingParams(max_tokens=4, temperature=temperature))
        assert len(llm.generate([[1, 2, 3]], SamplingParams(max_tokens=1))[0].token_ids) == 1


EXPERT = "language_model.model.layers.1.mlp.experts.3.up_proj"


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        (f"{EXPERT}.weight_scale", np.zeros((96, 4), np.float16), "weight_scale is F16.*BF16 is"),
        (f"{EXPERT}.weight_packed", np.zeros((96, 15), np.int32), r"weight_packed has the shape \(96, 15\)"),
        (f"{EXPERT}.weight_zero_point", np.zeros(1, np.int32), "weight_zero_point belongs to a quantisation"),
        ("language_model.lm_head.weight_packed", np.zeros(1, np.int32), "lm_head.weight_packed belongs to a"),
    ],
)
def test_a_tensor_of_another_quantisation_is_named(tmp_path, name, value, message):
    rewrite(write_mixture(tmp_path, "kimi_k2", shards=1), lambda tensors: tensors.update({name: value}))
    with pytest.raises(CheckpointError, match=message):
        LLM(tmp_path)
