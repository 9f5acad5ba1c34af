import shutil

import pytest

from infire_jax import CheckpointError, verify
from tests.bundles import MANIFEST, flip
from tests.checkpoints import edit_json, write_checkpoint


def test_a_bundle_equals_its_model_however_that_is_sharded(bundle, tmp_path):
    assert verify(bundle, against=write_checkpoint(tmp_path, shards=1)).tensors == 21


def test_one_bit_of_difference_is_found(bundle, tmp_path):
    flip(write_checkpoint(tmp_path) / "model.safetensors", -1, mask=0x80)
    with pytest.raises(CheckpointError, match=r"tensor model\.norm\.weight differs .* first at byte 255"):
        verify(bundle, against=tmp_path)


@pytest.mark.parametrize(
    "change, message",
    [
        ({"tie_word_embeddings": True}, r"lm_head.weight is BF16 \(320, 128\) in .* but absent in"),
        ({"num_hidden_layers": 3}, "layers.2.input_layernorm.weight is absent in"),
        ({"dtype": "float16"}, r"but F16 \(320, 128\) in"),
        ({"vocab_size": 300}, r"but BF16 \(300, 128\) in"),
    ],
)
def test_another_model_is_told_apart(bundle, tmp_path, change, message):
    with pytest.raises(CheckpointError, match=message):
        verify(bundle, against=write_checkpoint(tmp_path, **change))


def test_the_settings_must_match_too(bundle, model, tmp_path):
    other = shutil.copytree(model, tmp_path / "other")
    edit_json(other / "config.json", rope_theta=500000.0)
    with pytest.raises(CheckpointError, match=r"tensors are identical, but config\.json differs"):
        verify(bundle, against=other)
    (other / "chat_template.jinja").write_text("{{ messages }}")
    with pytest.raises(CheckpointError, match=r"has no chat_template\.jinja"):
        verify(bundle, against=other)


def test_a_file_added_to_a_bundle_is_named_as_unchecked(bundle, tmp_path, caplog):
    copy = shutil.copytree(bundle, tmp_path / "copy")
    for name in ("chat_template.jinja", "README.md", ".gitattributes"):
        (copy / name).write_text(name)
    verify(copy)
    (warning,) = caplog.messages
    assert warning.endswith("not checked: chat_template.jinja")


def test_a_plain_model_is_not_a_bundle(model):
    with pytest.raises(CheckpointError, match=f"is not a bundle: it has no {MANIFEST}"):
        verify(model)
