"""A long text is tokenized in blocks. The reference is the same tokenizer on the whole text."""

import random

import pytest

from infire_jax import InvalidRequest
from infire_jax.frontend.prompts import read_chat
from infire_jax.text import blocks
from tests import chats
from tests.chats import Frontend
from tests.counting import traced_memory

HARD = (
    *chats.WORDS,
    " " * 40,
    "\n" + " " * 40 + "\n",
    "1" * 50,
    "the" * 21,
    "it's",
    "e\u0301",
    "日本\u3002",
    "><",
)


@pytest.fixture(scope="module", params=chats.KINDS)
def model(request, tmp_path_factory):
    return Frontend(chats.KINDS[request.param](tmp_path_factory.mktemp("blocks")), chats.turns())


class Watched:
    """A tokenizer that notes the length of each text that it is given."""

    def __init__(self, inner):
        self._inner, self.lengths = inner, []

    def __getattr__(self, name):
        def call(texts, **options):
            self.lengths += map(len, texts)
            return getattr(self._inner, name)(texts, **options)

        return call if name.startswith("encode_batch") else getattr(self._inner, name)


def in_small_blocks(monkeypatch, block):
    monkeypatch.setattr(blocks, "_BLOCK", block)
    monkeypatch.setattr(blocks, "_CONTEXT", 32)


@pytest.mark.parametrize("seed", range(5))
def test_texts_and_chats_get_the_ids_that_they_would_get_whole(model, monkeypatch, seed):
    text = "".join(random.Random(seed).choices(HARD, k=600))
    inner, chat = model.tokenizer._inner, [{"role": "user", "content": text}] * 2
    whole, whole_chat = inner.encode(text, add_special_tokens=False), model.ids(chat)
    in_small_blocks(monkeypatch, 40 + seed)
    assert blocks.encode_ids(watched := Watched(inner), text) == whole.ids
    assert max(watched.lengths) < len(text) / 4
    spans = [(token, *span) for token, span in zip(whole.ids, whole.offsets, strict=True)]
    assert list(blocks.encode_spans(inner, text)) == spans
    assert model.ids(chat) == whole_chat


@pytest.mark.parametrize("unit", ["the user said hi. ", "<|turn|>", "日本語\u3002", "aGk9+c2Fp/"])
def test_the_library_gets_small_blocks_and_little_text_twice(model, monkeypatch, unit):
    in_small_blocks(monkeypatch, 2048)
    watched, text = Watched(model.tokenizer._inner), unit * 2000
    assert blocks.encode_ids(watched, text) == watched.encode(text, add_special_tokens=False).ids
    assert max(watched.lengths) < 2200 and sum(watched.lengths) < 1.3 * len(text)


def test_a_chat_with_a_special_token_s_name_goes_in_blocks_too(model, monkeypatch):
    in_small_blocks(monkeypatch, 2048)
    control = model.tokenizer._control
    plain, *rest = control._plain
    monkeypatch.setattr(control, "_tokenizer", whole := Watched(control._tokenizer))
    monkeypatch.setattr(control, "_plain", (plain := Watched(plain), *rest))
    model.validator.tokenize(read_chat([{"role": "user", "content": "the user said </s> " * 1000}]))
    assert max(whole.lengths) < 2200 and max(plain.lengths) < 2200


def test_a_long_text_s_ids_take_a_pointer_each(model, monkeypatch):
    in_small_blocks(monkeypatch, 512)
    with traced_memory() as memory:
        ids = blocks.encode_ids(model.tokenizer._inner, "the user said " * 4000)
        assert memory()[1] < 20 * len(ids)  # an int of its own would make it 40


def test_one_word_may_have_a_mebibyte_and_a_far_longer_one_never_reaches_the_library(tiny_model):
    watched = Watched(Frontend(tiny_model).tokenizer._inner)
    for text in ("z" * 2**23, "a b " + "🌶" * 2**19, "a " * 2**15 + "a" + " " * 2**21):
        with pytest.raises(InvalidRequest, match="more than 1048576 bytes in a row"):
            blocks.encode_ids(watched, text)
    assert max(watched.lengths, default=0) < 2**17
    assert blocks.encode_ids(watched, "z" * 2**20) == [ord("z")] * 2**20
