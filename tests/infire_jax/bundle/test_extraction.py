import shutil

import pytest

from infire_jax import CheckpointError, export
from tests.bundles import contents, edit_manifest


def test_every_file_comes_back_byte_for_byte(model, bundle, tmp_path):
    export(bundle, tmp_path)
    assert contents(tmp_path) == contents(model)


def test_a_fault_in_the_last_tensor_leaves_no_folder(bundle, tmp_path):
    damaged = shutil.copytree(bundle, tmp_path / "damaged")
    edit_manifest(damaged, lambda manifest: manifest["tensors"][-1].update(checksum="0" * 16))
    with pytest.raises(CheckpointError, match="fails its checksum"):
        export(damaged, tmp_path / "back")
    assert list(tmp_path.iterdir()) == [damaged]


@pytest.mark.transformers
def test_transformers_loads_the_export_and_gives_the_same_logits(model, bundle, tmp_path):
    import torch
    import transformers

    def logits(folder):
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
        chat = [{"role": "user", "content": "Hello"}]
        inputs = tokenizer.apply_chat_template(chat, return_tensors="pt", return_dict=True)
        return transformers.AutoModelForCausalLM.from_pretrained(folder)(inputs["input_ids"]).logits

    export(bundle, tmp_path)
    assert torch.equal(logits(tmp_path), logits(model))
