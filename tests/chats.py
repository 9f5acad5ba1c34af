"""Small tokenizers of each kind, templates with the habits of published ones, and random conversations."""

import base64
import json

import tokenizers
from tokenizers import decoders, models, normalizers, pre_tokenizers

from infire_jax import SamplingParams
from infire_jax.frontend.model_defaults import read_model_defaults
from infire_jax.frontend.prompts import read_chat
from infire_jax.frontend.validator import Validator
from infire_jax.text.tokenizer import Tokenizer
from tests.checkpoints import write_json

SPECIAL = ("<s>", "</s>", "<|turn|>", "[INST]", "[/INST]", "[TOOL_CALLS]")
PLAIN = ("<think>", "</think>", "<tool_call>", "</tool_call>")
WORDS = (
    *(
        "the",
        "hi",
        "The",
        "a",
        "user",
        "HTTP",
        "don't",
        "12",
        "3.5",
        "é",
        "e\u0301",
        "日本",
        "🌶",
        "\U00020000",
    ),
    *(
        " ",
        " ",
        "  ",
        "\n",
        "\n\n",
        "\r\n",
        "\t",
        "\u00a0",
        "\u2028",
        "<",
        ">",
        "[1]",
        "<b>",
        '"',
        "\\",
        "{{ 7 }}",
    ),
)
CORPUS = [" ".join(WORDS[:9]), "the user said hi, the assistant said the rest\n\n"] * 4

_CALL = '<tool_call>\n{"name": "{{ call.function.name }}", "arguments": ARGUMENTS}\n</tool_call>'
_TURNS = (
    "{{ bos_token }}{% if tools %}<|turn|>tools\n{{ tools | tojson }}{{ eos_token }}{% endif %}"
    "{% if reasoning_effort %}Effort: {{ reasoning_effort }}{% endif %}"
    "{% for message in messages %}<|turn|>{{ message.role }}\n"
    "{% if message.reasoning_content %}<think>\n{{ message.reasoning_content }}\n</think>\n\n{% endif %}"
    "CONTENT"
    f"{{% for call in message.tool_calls or [] %}}{_CALL}{{% endfor %}}{{{{ eos_token }}}}{{% endfor %}}"
    "{% if add_generation_prompt %}<|turn|>assistant\nBEGIN{% endif %}"
)
_PARTS = "{% for part in message.content %}({{ part.text | trim }}){% endfor %}"


def turns(content="{{ message.content }}", arguments="{{ call.function.arguments | tojson }}", begin=""):
    return _TURNS.replace("CONTENT", content).replace("ARGUMENTS", arguments).replace("BEGIN", begin)


# By what each reads.
TEMPLATES = {
    "strings": turns("{{ message.content | trim }}"),
    "parts": turns(_PARTS),
    "both": turns(
        f"{{% if message.content is string %}}{{{{ message.content }}}}{{% else %}}{_PARTS}{{% endif %}}"
    ),
    "text arguments": turns(arguments="{{ '' + call.function.arguments }}"),
}
OPENS_THINKING = turns(begin="<think>\n{% if enable_thinking is false %}\n</think>\n\n{% endif %}")
# As Mistral v0.3's: the system message goes with a user's last word, and a turn with calls shows no text.
INSTRUCTIONS = (
    "{{ bos_token }}{% if tools %}{{ tools | tojson }}{% endif %}{% for message in messages %}"
    "{% if message.role == 'user' %}[INST] "
    "{% if loop.last and messages[0].role == 'system' %}{{ messages[0].content }}\n\n{% endif %}"
    "{{ message.content }}[/INST]{% elif message.tool_calls %}[TOOL_CALLS] ["
    "{{ message.tool_calls | map(attribute='function') | map('tojson') | join(', ') }}]</s>"
    "{% elif message.role != 'system' %} {{ message.content }}</s>{% endif %}{% endfor %}"
)


def write_byte_level(folder, **settings):
    tokenizer = tokenizers.Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    tokenizer.train_from_iterator(
        CORPUS, tokenizers.trainers.BpeTrainer(initial_alphabet=alphabet, show_progress=False)
    )
    return _save(folder, tokenizer, {"tokenizer_class": "PreTrainedTokenizerFast"} | settings)


def write_sentencepiece(folder, **settings):
    """As Llama 2's, whose normalizer puts a space before every piece of text."""
    merges = [("▁", "t"), ("h", "e"), ("▁t", "he"), ("h", "i"), ("▁", "hi"), ("▁", "a"), ("▁", "▁")]
    letters = [*(f"<0x{byte:02X}>" for byte in range(256)), *"▁theaiusr<>/"]
    pieces = ["<unk>", *letters, *map("".join, merges)]
    tokenizer = tokenizers.Tokenizer(
        models.BPE({each: i for i, each in enumerate(pieces)}, merges, byte_fallback=True)
    )
    tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1)]
    tokenizer.decoder = decoders.Sequence(steps)
    tokenizer.add_special_tokens(["<unk>"])
    return _save(folder, tokenizer, {"tokenizer_class": "LlamaTokenizer", "legacy": False} | settings)


def write_tiktoken(folder, **settings):
    tokens = [
        *(bytes([byte]) for byte in range(256)),
        b"th",
        b"the",
        b" the",
        b"hi",
        b"\n\n",
        b"12",
        b"\xc3\xa9",
    ]
    lines = [b"%s %d\n" % (base64.b64encode(token), rank) for rank, token in enumerate(tokens)]
    (folder / "tiktoken.model").write_bytes(b"".join(lines))
    added = [{"content": name, "special": name in SPECIAL} for name in (*SPECIAL, *PLAIN)]
    own = {
        "added_tokens_decoder": dict(enumerate(added, len(tokens))),
        "auto_map": {"AutoTokenizer": ["tokenization_kimi.TikTokenTokenizer", None]},
    }
    return _save(folder, None, own | settings)


KINDS = {"byte-level": write_byte_level, "sentencepiece": write_sentencepiece, "tiktoken": write_tiktoken}


def _save(folder, tokenizer, settings):
    if tokenizer:
        tokenizer.add_special_tokens(list(SPECIAL))
        tokenizer.add_tokens([tokenizers.AddedToken(name, normalized=False) for name in PLAIN])
        tokenizer.save(str(folder / "tokenizer.json"))
    write_json(folder / "tokenizer_config.json", {"bos_token": "<s>", "eos_token": "</s>"} | settings)
    write_json(folder / "config.json", {"model_type": "llama"})
    return folder


class Frontend:
    """The text side of a model, with no engine."""

    def __init__(self, folder, template=None):
        self.tokenizer = Tokenizer(folder, template)
        size = self.tokenizer._inner.get_vocab_size()
        self.validator = Validator(self.tokenizer, read_model_defaults(folder), size, 2**16)

    def job(self, messages, params=None, **options):
        return self.validator.validate(read_chat(messages, **options), params or SamplingParams())

    def ids(self, messages, **options):
        return list(self.validator.tokenize(read_chat(messages, **options)))

    def shown(self, messages, **options):
        return self.tokenizer._inner.decode(self.ids(messages, **options), skip_special_tokens=False)


def random_text(chance, words=WORDS):
    return "".join(chance.choices(words, k=chance.randint(0, 6))) + chance.choice(["x", "y ", "z\n"])


def random_chat(chance, words=WORDS, tools=True):
    """Messages and options, as in a request. Turns alternate, as many templates demand."""

    def content():
        parts = [{"type": "text", "text": random_text(chance, words)} for _ in range(chance.randint(1, 3))]
        return parts if chance.random() < 0.3 else parts[0]["text"]

    def reply(**more):
        thinking = {"reasoning_content": random_text(chance, words)} if chance.random() < 0.4 else {}
        return {"role": "assistant", "content": content(), **thinking, **more}

    tools = tools and chance.random() < 0.5
    messages = [{"role": "system", "content": content()}] if chance.random() < 0.5 else []
    for turn in range(last := chance.randint(1, 3), 0, -1):
        messages.append({"role": "user", "content": content()})
        if tools and chance.random() < 0.6:
            calls = [_random_call(chance, words) for _ in range(chance.randint(1, 2))]
            messages.append(
                reply(tool_calls=calls, **chance.choice([{}, {"content": None}, {"content": ""}]))
            )
            messages += [{"role": "tool", "tool_call_id": call["id"], "content": content()} for call in calls]
        if turn > 1 or (last > 1 and chance.random() < 0.3):
            messages.append(reply())
    options = {"add_generation_prompt": True}
    if messages[-1]["role"] == "assistant":
        options = {"add_generation_prompt": False, "continue_final_message": chance.random() < 0.7}
    if chance.random() < 0.3:
        options["reasoning_effort"] = chance.choice(["low", "high"])
    if tools:
        city = {"type": "string", "description": random_text(chance, words)}
        parameters = {"type": "object", "properties": {"city": city}, "required": ["city"]}
        function = {"name": "weather", "description": random_text(chance, words), "parameters": parameters}
        options["tools"] = [{"type": "function", "function": function}]
    return messages, options


def _random_call(chance, words):
    arguments = json.dumps({"city": random_text(chance, words), "days": [1, None]}, ensure_ascii=False)
    function = {"name": "weather", "arguments": arguments}
    return {"id": f"call{chance.randrange(10**5):05}", "type": "function", "function": function}


def as_read(messages, reads):
    """The messages as a careful user of transformers would give them to a template that `reads` so."""
    messages = json.loads(json.dumps(messages))
    for message in messages:
        content = message["content"]
        if isinstance(content, list) and reads not in ("parts", "both"):
            message["content"] = "\n".join(part["text"] for part in content)
        elif isinstance(content, str) and reads == "parts":
            message["content"] = [{"type": "text", "text": content}]
        for call in message.get("tool_calls", ()) if reads != "text arguments" else ():
            call["function"]["arguments"] = json.loads(call["function"]["arguments"])
    return messages
