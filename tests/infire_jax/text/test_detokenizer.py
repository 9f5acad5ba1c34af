"""The reference is the one-shot `decode` of the `tokenizers` library."""

import pytest
import tokenizers
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import decoders, normalizers

from infire_jax.errors import CheckpointError
from infire_jax.text.detokenizer import Detokenizer
from infire_jax.text.tokenizer import Tokenizer

LLAMA_2 = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
DECODERS = {
    "llama 2": decoders.Sequence(LLAMA_2),
    "no first space": decoders.Sequence(LLAMA_2[:3]),
    "metaspace": decoders.Sequence([decoders.Metaspace(), decoders.ByteFallback()]),
}
texts = st.text(st.sampled_from("the  a\né日🌶\ufffd") | st.characters(codec="utf-8", exclude_characters="▁"))


def write_sentencepiece(folder, decoder):
    pieces = ["<s>", *(f"<0x{byte:02X}>" for byte in range(256)), *"▁thea", "▁t", "he", "▁the", "▁a"]
    merges = [("▁", "t"), ("h", "e"), ("▁t", "he"), ("▁", "a")]
    vocabulary = {piece: index for index, piece in enumerate(pieces)}
    reference = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, merges, byte_fallback=True))
    reference.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    reference.decoder = decoder
    reference.add_special_tokens(["<s>"])
    reference.save(str(folder / "tokenizer.json"))
    return reference


def deltas(tokenizer, ids, prompt_ids=()):
    detokenizer = Detokenizer(tokenizer, prompt_ids)
    return [*map(detokenizer.push, ids), detokenizer.flush()]


def test_any_byte_level_ids_join_to_the_one_shot_text(tiny_model):
    tokenizer = Tokenizer(tiny_model)
    reference = tokenizers.Tokenizer.from_file(str(tiny_model / "tokenizer.json"))

    # Any id: broken UTF-8, special tokens, and the padding ids that have no text.
    @given(st.lists(st.integers(0, 319)) | texts.map(tokenizer.encode))
    def check(ids):
        assert "".join(deltas(tokenizer, ids)) == reference.decode(ids)

    check()
    for token in range(320):
        assert "".join(deltas(tokenizer, [token])) == reference.decode([token])


def test_a_character_arrives_once_and_whole(tiny_model):
    assert deltas(Tokenizer(tiny_model), "a🌶".encode()) == ["a", "", "", "", "🌶", ""]


@pytest.mark.parametrize("decoder", DECODERS)
def test_a_sentencepiece_reply_continues_its_prompt(tmp_path, decoder):
    reference = write_sentencepiece(tmp_path, DECODERS[decoder])
    tokenizer = Tokenizer(tmp_path)

    @given(st.sampled_from(["", "the", "a é"]), texts)
    def check(prompt, reply):
        prompt_ids, ids = [0, *reference.encode(prompt).ids], reference.encode(reply).ids
        text = "".join(deltas(tokenizer, ids, prompt_ids))
        assert reference.decode(prompt_ids) + text == reference.decode(prompt_ids + ids)

    check()


def test_a_character_cut_short_does_not_spoil_the_one_before(tmp_path):
    reference = write_sentencepiece(tmp_path, DECODERS["llama 2"])
    ids = reference.encode("🌶🌶").ids[:-1]
    assert "".join(deltas(Tokenizer(tmp_path), ids)) == "🌶\ufffd"


def test_another_kind_of_decoder_is_refused_by_name(tmp_path):
    write_sentencepiece(tmp_path, decoders.WordPiece())
    with pytest.raises(CheckpointError, match="WordPiece"):
        Tokenizer(tmp_path)
