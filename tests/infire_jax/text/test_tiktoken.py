"""Kimi's tokenizer files, with a small trained vocabulary, against the tiktoken library."""

import base64
import collections
import itertools
import random

import pytest
import tiktoken

from infire_jax import compress
from infire_jax.checkpoint import locate
from infire_jax.checkpoint.files import list_folder, small_files
from infire_jax.errors import CheckpointError
from infire_jax.text.detokenizer import Detokenizer
from infire_jax.text.tokenizer import Tokenizer
from tests.checkpoints import edit_json, write_json

PUBLISHED_PATTERN = "|".join(
    [
        r"[\p{Han}]+",
        r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]*"
        r"[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]+(?i:'s|'t|'re|'ve|'m|'ll|'d)?",
        r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]+"
        r"[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]*(?i:'s|'t|'re|'ve|'m|'ll|'d)?",
        r"\p{N}{1,3}",
        r" ?[^\s\p{L}\p{N}]+[\r\n]*",
        r"\s*[\r\n]+",
        r"\s+(?!\S)",
        r"\s+",
    ]
)
FRAGMENTS = [
    *("你好", "世界", "々", "の", "한", "。", "the", "The", "HTTP", "a", "aa", "e\u0301", "'s", "'LL"),
    *("1", "23", "٣", "🙂", "👩\u200d🔬", "!", "()", " ", " ", "  ", "\t", "\n", "\r\n", "\u00a0", "\u3000"),
]
UNREACHABLE = b"xyz"  # no two tokens make it


def mixed_text(seed, fragments):
    return "".join(random.Random(seed).choices(FRAGMENTS, k=fragments))


def train(text, size):
    """Pairs are counted across the whole text, so a wrong split finds tokens that the right one cannot."""
    tokens, parts = [bytes([byte]) for byte in range(256)], [bytes([byte]) for byte in text.encode()]
    while len(tokens) < size:
        ((pair, _),) = collections.Counter(itertools.pairwise(parts)).most_common(1)
        tokens += [b"".join(pair)] * (b"".join(pair) not in tokens)
        merged = []
        for part in parts:
            merged[-1:] = [merged[-1] + part] if (*merged[-1:], part) == pair else [*merged[-1:], part]
        parts = merged
    return tokens


TOKENS = 600
NAMED = {TOKENS: "[BOS]", TOKENS + 1: "[EOS]", TOKENS + 2: "<|im_end|>", TOKENS + 255: "[PAD]"}
THINK = TOKENS + 22


@pytest.fixture(scope="module")
def tokens():
    return [*train(mixed_text(-1, 1500), TOKENS - 1), UNREACHABLE]


@pytest.fixture
def kimi(folder, tokens):
    (folder / "tokenizer.json").unlink()
    lines = [b"%s %d\n" % (base64.b64encode(token), rank) for rank, token in enumerate(tokens)]
    (folder / "tiktoken.model").write_bytes(b"".join(lines))
    added = {i: {"content": name, "special": True} for i, name in NAMED.items()}
    config = {
        "added_tokens_decoder": added | {THINK: {"content": "<think>", "special": False}},
        "auto_map": {"AutoTokenizer": ["tokenization_kimi.TikTokenTokenizer", None]},
        "tokenizer_class": "TikTokenTokenizer",
        "bos_token": "[BOS]",
        "eos_token": "[EOS]",
    }
    write_json(folder / "tokenizer_config.json", config)
    (folder / "chat_template.jinja").write_text("{{ messages[0].content }}<|im_end|><think>")
    return folder


def test_mixed_text_has_tiktokens_ids_and_streams_back(kimi, tokens):
    ranks = {token: rank for rank, token in enumerate(tokens)}
    expected = tiktoken.Encoding("kimi", pat_str=PUBLISHED_PATTERN, mergeable_ranks=ranks, special_tokens={})
    tokenizer = Tokenizer(kimi)
    for text in [UNREACHABLE.decode(), "a" * 99, " " * 99, *(mixed_text(seed, 60) for seed in range(300))]:
        ids, stream = tokenizer.encode(text), Detokenizer(tokenizer)
        assert ids == expected.encode(text), text
        assert "".join(map(stream.push, ids)) == text


def test_named_and_reserved_tokens_follow_the_ranks(kimi):
    tokenizer = Tokenizer(kimi)
    assert tokenizer.encode(f"[PAD]<|reserved_token_{TOKENS + 3}|>") == [TOKENS + 255, TOKENS + 3]
    assert tokenizer.encode_chat([{"role": "user", "content": "X"}]) == [ord("X"), TOKENS + 2, THINK]
    assert [tokenizer.token_bytes(i) for i in (TOKENS + 2, TOKENS + 3, THINK)] == [b"", b"", b"<think>"]


def test_the_end_of_a_turn_is_a_stop_for_kimi_alone(kimi, tiny_model):
    assert Tokenizer(kimi).stop_ids == {TOKENS + 1, TOKENS + 2}
    other = Tokenizer(tiny_model)
    assert other.stop_ids == {other.eos_id}


def test_downloads_and_bundles_carry_the_vocabulary(kimi, tmp_path_factory):
    assert "tiktoken.model" in small_files(list_folder(kimi))
    bundle = tmp_path_factory.mktemp("bundles") / "kimi"
    compress(kimi, bundle)
    text = mixed_text(0, 60)
    assert Tokenizer(locate(bundle)).encode(text) == Tokenizer(kimi).encode(text)


def test_a_fine_tune_may_point_at_the_code_of_its_base(kimi):
    classes = {"AutoTokenizer": ["moonshotai/Kimi-K2.5--tokenization_kimi.TikTokenTokenizer", None]}
    edit_json(kimi / "tokenizer_config.json", auto_map=classes)
    assert Tokenizer(kimi).encode("xyz") == [TOKENS - 1]


@pytest.mark.parametrize("name", ["tiktoken.model", "qwen.tiktoken"])
def test_an_unknown_split_is_refused_by_name(kimi, name):
    (kimi / "tiktoken.model").rename(kimi / name)
    edit_json(kimi / "tokenizer_config.json", auto_map={"AutoTokenizer": ["tokenization_qwen.QWen", None]})
    with pytest.raises(CheckpointError, match=rf"{name} does not say how .* names tokenization_qwen\.QWen"):
        Tokenizer(kimi)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (b"AQ== 1\n", b"AQ==\n", "line 2 is not a token and a rank"),
        (b"AQ== 1\n", b"A?Q== 1\n", "line 2 is not a token and a rank"),
        (b"AQ== 1\n", b"", "a rank is missing"),
        (b"AQ== 1\n", b"AA== 1\n", "comes twice"),
        (b"AQ== 1\n", b"AQEB 1\n", "no token for the byte 0x01"),
        (b"eHl6 599\n", b"", "has 599 tokens, but tokenizer_config.json goes on from 600"),
        (b"AA== 0\n", b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
    ],
)
def test_a_damaged_vocabulary_is_refused(kimi, old, new, message):
    path = kimi / "tiktoken.model"
    path.write_bytes(path.read_bytes().replace(old, new, 1))
    with pytest.raises(CheckpointError, match=message):
        Tokenizer(kimi)
