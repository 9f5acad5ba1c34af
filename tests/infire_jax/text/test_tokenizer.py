import pytest
import tokenizers

from infire_jax.errors import CheckpointError
from infire_jax.text.tokenizer import Tokenizer
from tests.checkpoints import BOS_ID, EOS_ID, TURN_ID, add_tokens, edit_json, write_json


def test_a_prompt_and_a_chat_each_begin_with_exactly_one_bos(tiny_model):
    tokenizer = Tokenizer(tiny_model)
    assert tokenizer.encode("X") == tokenizer.encode("<|begin|>X") == [BOS_ID, ord("X")]
    chat = tokenizer.encode_chat([{"role": "user", "content": "X"}])
    assert chat[:2] == [BOS_ID, TURN_ID]
    assert chat.count(BOS_ID) == 1


def test_truncation_and_padding_saved_with_the_tokenizer_do_not_apply(folder):
    saved = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    saved.enable_truncation(4)
    saved.enable_padding(length=16)
    saved.save(str(folder / "tokenizer.json"))
    assert Tokenizer(folder).encode("ABCDEFG") == [BOS_ID, *b"ABCDEFG"]


def test_tokens_that_only_the_configuration_declares_are_added(folder):
    added = {"312": {"content": "<think>", "special": False}, "313": {"content": "<pad>", "special": True}}
    edit_json(folder / "tokenizer_config.json", added_tokens_decoder=added)
    tokenizer = Tokenizer(folder)
    assert tokenizer.encode("<think><pad>") == [BOS_ID, 312, 313]
    assert (tokenizer.token_bytes(312), tokenizer.token_bytes(313)) == (b"<think>", b"")


def test_files_that_disagree_on_an_id_are_refused(folder):
    edit_json(folder / "tokenizer_config.json", added_tokens_decoder={"315": {"content": "<think>"}})
    with pytest.raises(CheckpointError, match="'<think>' the id 315"):
        Tokenizer(folder)


def test_special_tokens_may_be_objects_in_the_older_file(folder):
    edit_json(folder / "tokenizer_config.json", remove=("eos_token",), pad_token=None, add_bos_token=True)
    write_json(folder / "special_tokens_map.json", {"eos_token": {"content": "<|end|>", "lstrip": False}})
    assert Tokenizer(folder).eos_id == EOS_ID


def test_the_tokens_that_end_a_reply_of_gemma_are_stops_without_a_generation_config(folder):
    add_tokens(folder, special=["<|tool_response>"])
    assert Tokenizer(folder).stop_ids == {EOS_ID}  # another family may have one of them
    add_tokens(folder, special=["<turn|>"])
    tokenizer = Tokenizer(folder)
    assert tokenizer.stop_ids == {EOS_ID, *tokenizer.encode("<turn|><|tool_response>", False)}


def test_a_missing_tokenizer_is_named(folder):
    (folder / "tokenizer.json").unlink()
    with pytest.raises(CheckpointError, match=r"tokenizer\.json is missing"):
        Tokenizer(folder)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("tokenizer.json", '{"version": "1.0", "mod'),
        ("tokenizer_config.json", "[]"),
        ("tokenizer_config.json", '{"eos_token": {}}'),
        ("tokenizer_config.json", '{"added_tokens_decoder": {"312": {"content": 5}}}'),
        ("tokenizer_config.json", '{"chat_template": [{"name": "default"}]}'),
    ],
)
def test_a_damaged_file_is_a_checkpoint_error(folder, name, text):
    (folder / name).write_text(text)
    with pytest.raises(CheckpointError, match="tokenizer"):
        Tokenizer(folder)
