"""A chat's ids are those of `apply_chat_template`, and a reply's text is that of `decode`."""

import random

import pytest
import tokenizers

from infire_jax.text.detokenizer import Detokenizer
from infire_jax.text.tokenizer import Tokenizer
from tests import chats
from tests.chats import INSTRUCTIONS, KINDS, PLAIN, SPECIAL, TEMPLATES, WORDS, Frontend
from tests.checkpoints import edit_json
from tests.infire_jax.text.test_tiktoken import PUBLISHED_PATTERN
from tests.tool_templates import TOOLS

pytestmark = pytest.mark.transformers
HI = [{"role": "user", "content": "hi"}]


def reference_of(folder):
    import transformers
    from transformers.convert_slow_tokenizer import TikTokenConverter

    if not (folder / "tiktoken.model").exists():
        return transformers.AutoTokenizer.from_pretrained(folder)
    converted = TikTokenConverter(
        str(folder / "tiktoken.model"), PUBLISHED_PATTERN, extra_special_tokens=SPECIAL
    )
    reference = transformers.TokenizersBackend(
        tokenizer_object=converted.converted(), bos_token="<s>", eos_token="</s>"
    )
    reference.add_tokens(list(PLAIN))
    return reference


@pytest.fixture(scope="module", params=KINDS)
def pair(request, tmp_path_factory):
    folder = KINDS[request.param](tmp_path_factory.mktemp("kind"))
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TIKTOKEN_CACHE_DIR", "")  # or it would keep a copy of the file by its path
        return folder, reference_of(folder)


@pytest.mark.parametrize("reads", TEMPLATES)
def test_random_conversations_get_the_same_ids(pair, reads):
    folder, reference = pair
    ours = Frontend(folder, TEMPLATES[reads])
    for seed in range(60):
        messages, options = chats.random_chat(random.Random(seed), (*WORDS, *PLAIN))
        given = chats.as_read(messages, reads)
        expected = reference.apply_chat_template(given, chat_template=TEMPLATES[reads], **options)
        assert ours.ids(messages, **options) == expected["input_ids"], seed


def test_random_replies_get_the_same_text(pair):
    folder, reference = pair
    tokenizer, chance = Tokenizer(folder), random.Random(0)
    for _ in range(100):
        ids = reference.encode(
            chats.random_text(chance, (*WORDS, *PLAIN, *SPECIAL)), add_special_tokens=False
        )
        detokenizer = Detokenizer(tokenizer)
        assert "".join(map(detokenizer.push, ids)) == reference.decode(ids, skip_special_tokens=True)


def test_a_special_token_s_name_is_split_as_any_other_text(pair):
    folder, reference = pair
    ours, chance = Frontend(folder, "{{ messages[0].content }}"), random.Random(0)
    for _ in range(100):
        text = chats.random_text(chance, (*WORDS, *PLAIN, *SPECIAL * 4))
        expected = reference.encode(text, add_special_tokens=False, split_special_tokens=True)
        assert ours.ids([{"role": "user", "content": text}]) == expected


def test_no_space_follows_a_special_token_unless_the_tokenizer_is_legacy(tmp_path):
    """https://github.com/huggingface/transformers/issues/31513"""
    chats.write_sentencepiece(tmp_path, chat_template=INSTRUCTIONS)
    pieces = reference_of(tmp_path).convert_ids_to_tokens(Frontend(tmp_path).ids(HI))
    assert pieces == ["<s>", "[INST]", "▁hi", "[/INST]"]


@pytest.mark.parametrize(
    ("write", "model_type", "settings"),
    [
        (chats.write_sentencepiece, "llama", {"legacy": True}),
        (chats.write_sentencepiece, "llama", {"add_prefix_space": False}),
        (chats.write_sentencepiece, "llama", {"tokenizer_class": "PreTrainedTokenizerFast"}),
        (chats.write_sentencepiece, "mistral", {}),
        (chats.write_byte_level, "llama", {"tokenizer_class": "LlamaTokenizerFast"}),
        (chats.write_byte_level, "qwen2", {}),
        (chats.write_byte_level, "qwen3", {}),
        (chats.write_byte_level, "qwen3", {"tokenizer_class": "Qwen2Tokenizer"}),
    ],
)
@pytest.mark.parametrize("normalized", [False, True])
def test_the_class_that_a_checkpoint_names_has_the_same_effect(
    tmp_path, write, model_type, settings, normalized
):
    write(tmp_path, **settings)
    edit_json(tmp_path / "config.json", model_type=model_type)
    saved = tokenizers.Tokenizer.from_file(str(tmp_path / "tokenizer.json"))
    saved.add_special_tokens([tokenizers.AddedToken("<old>", normalized=normalized, special=True)])
    saved.save(str(tmp_path / "tokenizer.json"))
    reference, tokenizer, chance = reference_of(tmp_path), Tokenizer(tmp_path), random.Random(0)
    for _ in range(40):
        text = chats.random_text(chance, (*WORDS, *SPECIAL, *["<old>"] * 4))
        assert tokenizer.encode(text) == reference.encode(text), text


def test_fix_mistral_regex_mends_the_pattern(tmp_path):
    chats.write_byte_level(tmp_path)
    saved = tokenizers.Tokenizer.from_file(str(tmp_path / "tokenizer.json"))
    vocabulary = saved.get_vocab(with_added_tokens=False)
    vocabulary |= {
        piece: i for i, piece in enumerate(["aB", *map("x{}".format, range(10**5))], len(vocabulary))
    }
    large = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [("a", "B")]))
    split = tokenizers.pre_tokenizers.Split(tokenizers.Regex(r"\p{L}+"), "isolated")
    to_bytes = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    large.pre_tokenizer, large.decoder = tokenizers.pre_tokenizers.Sequence([split, to_bytes]), saved.decoder
    large.save(str(tmp_path / "tokenizer.json"))
    edit_json(tmp_path / "config.json", model_type="mistral", transformers_version="4.50.0")
    plain = Tokenizer(tmp_path).encode("aB")
    edit_json(tmp_path / "tokenizer_config.json", fix_mistral_regex=True)
    assert Tokenizer(tmp_path).encode("aB") == reference_of(tmp_path).encode("aB") != plain


@pytest.mark.parametrize("in_files", [False, True])
def test_a_chat_with_tools_takes_the_template_named_tool_use(tmp_path, in_files):
    """https://github.com/ollama/ollama/pull/6522"""
    named = {
        "default": "{% for m in messages %}{{ m.content }}{% endfor %}",
        "tool_use": TEMPLATES["strings"],
    }
    if in_files:
        (chats.write_byte_level(tmp_path) / "chat_template.jinja").write_text(named["default"])
        (tmp_path / "additional_chat_templates").mkdir()
        (tmp_path / "additional_chat_templates/tool_use.jinja").write_text(named["tool_use"])
    else:
        chats.write_byte_level(tmp_path, chat_template=[{"name": n, "template": t} for n, t in named.items()])
    ours, reference = Frontend(tmp_path), reference_of(tmp_path)
    for tools in (None, TOOLS):
        expected = reference.apply_chat_template(HI, tools=tools, add_generation_prompt=True)["input_ids"]
        assert list(ours.job(HI, tools=tools).request.prompt_ids) == expected
