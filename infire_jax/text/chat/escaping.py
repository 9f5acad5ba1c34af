"""Keeps a caller's text from becoming control tokens, such as those that end a turn.

Before a chat is rendered, the first character of each such name in it is replaced by a stand-in. The control
tokens that remain are the template's. The text between them is then restored and tokenized as plain text.
"""

import functools
import itertools
import json
import re
import secrets
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

import tokenizers

from infire_jax.errors import InvalidRequest
from infire_jax.text.blocks import encode_ids, encode_spans

# Rare ideographs: they are printable and have no case, so a template's filters leave them as they are.
_STAND_INS = range(0x20000, 0x2A6D7)
_TAKEN = re.compile(r"[\U00020000-\U0002A6D6]|\\ud8[4-6][0-9a-f]\\ud[c-f][0-9a-f]{2}")


class StandIns:
    """Characters that occur nowhere in `data`, each of which takes the place of some text."""

    def __init__(self, data: Any) -> None:
        spelled = {found[0] for text in strings(data) for found in _TAKEN.finditer(text)}
        taken = {json.loads(f'"{each}"') for each in spelled}
        self._free = (character for character in map(chr, _STAND_INS) if character not in taken)
        self._by_original: dict[str, str] = {}

    def of(self, original: str) -> str:
        if original not in self._by_original:
            if (character := next(self._free, None)) is None:
                raise InvalidRequest("the chat has nearly every character of CJK Extension B; leave some out")
            self._by_original[original] = character
        return self._by_original[original]

    def mark(self, name: str) -> str:
        """A character by which a place can be found again in the rendered text."""
        return self.of(f"<{name}>")

    def undo_json_escapes(self, text: str) -> str:
        """Undo a template's ASCII JSON escapes of stand-ins, where it would not escape the original."""
        for original, stand_in in self._by_original.items():
            escaped = stand_in if original.isascii() else json.dumps(original)[1:-1]
            text = text.replace(json.dumps(stand_in)[1:-1], escaped)
        return text

    def restore(self, text: str) -> str:
        for original, stand_in in self._by_original.items():
            text = text.replace(stand_in, original)
        return text


class ControlTokens:
    """The tokens that only a template may write."""

    def __init__(self, tokenizer: tokenizers.Tokenizer, names: Collection[str]) -> None:
        self._tokenizer = tokenizer
        added = tokenizer.get_added_tokens_decoder()
        self._names = {i: token.content for i, token in added.items() if token.content in names}
        any_name = _any_of(sorted(names)) or "(?!)"
        self._name, self._name_start = re.compile(any_name), re.compile(f"(?s)(?={any_name}).")
        ends = {character for name in names for character in (name[0], name[-1])}
        brackets = sorted(character for character in ends if not (character.isalnum() or character.isspace()))
        self._bracket = re.compile("|".join(map(re.escape, brackets)) or "(?!)")
        self._insides = {name[1:-1].strip("|") for name in names} | {name[1:-1] for name in names}

    def find(self, text: str) -> list[str]:
        return self._name.findall(text)

    def escape_names(self, data: Any, stand_ins: StandIns) -> Any:
        """Escape control tokens' names and nothing else, so a template reads other text as it was sent."""
        return _map_strings(data, lambda text, _: self._name_start.sub(lambda m: stand_ins.of(m[0]), text))

    def escape_fragments(self, data: Any, stand_ins: StandIns) -> Any:
        """Escape names, and whatever a template could make one from by joining texts or cutting words out."""

        def escape(text: str, key: str | None) -> str:
            if key == "name" and text and text in self._insides:  # for a template that adds the brackets
                return stand_ins.of(text[0]) + text[1:]
            return self._bracket.sub(lambda match: stand_ins.of(match[0]), text)

        return _map_strings(data, escape)

    def encode(self, text: str, stand_ins: StandIns) -> list[int]:
        """The ids of a rendered chat, with a control token only where `text` spells one out."""
        if stand_ins.restore(text) == text:
            ids = encode_ids(self._tokenizer, text)
            # There are more where the tokenizer's normalizer turns other characters into a name.
            if sum(token in self._names for token in ids) <= len(self.find(text)):
                return ids
        ids, run, start = [], list[int](), 0
        for token, begin, end in encode_spans(self._tokenizer, text):
            if token in self._names and self._names[token] in text[begin:end]:
                ids += [*self._between(text[start:begin], run, stand_ins, first=not start), token]
                run, start = [], end
            else:
                run.append(token)
        return ids + self._between(text[start:], run, stand_ins, first=not start)

    def _between(self, text: str, ids: list[int], stand_ins: StandIns, first: bool) -> list[int]:
        restored = stand_ins.restore(text)
        if restored == text and self._names.keys().isdisjoint(ids):
            return ids
        plain, lead, true_ids = self._plain
        # SentencePiece puts a space before the start of a text, and the lead keeps this from being one.
        restored, skipped = (restored, 0) if first else (lead + restored, 1)
        ids = []
        for token, begin, end in itertools.islice(encode_spans(plain, restored), skipped, None):
            name = None if token in true_ids else self._names.get(token)
            # Some vocabularies reach a name from plain text. A single character is an unknown one.
            if name and (end - begin >= len(name) > 1):
                ids += [piece.id for character in name for piece in plain.model.tokenize(character)]
            else:
                ids.append(true_ids.get(token, token))
        return ids

    @functools.cached_property
    def _plain(self) -> tuple[tokenizers.Tokenizer, str, dict[int, int]]:
        """The tokenizer without control tokens, a token that no text has, and its added tokens' true ids."""
        whole = self._tokenizer
        plain, lead = tokenizers.Tokenizer(whole.model), f"<{secrets.token_hex(16)}>"
        plain.normalizer, plain.pre_tokenizer = whole.normalizer, whole.pre_tokenizer
        kept = {i: token for i, token in whole.get_added_tokens_decoder().items() if i not in self._names}
        plain.add_tokens([*kept.values(), tokenizers.AddedToken(lead, normalized=False)])
        true_ids = {token.content: i for i, token in kept.items()}
        own = plain.get_added_tokens_decoder().items()
        return plain, lead, {i: true_ids[token.content] for i, token in own if token.content != lead}


def strings(data: Any) -> Iterator[str]:
    """Every key and value of a JSON document that is a string."""
    if isinstance(data, str):
        yield data
    elif isinstance(data, Mapping | list | tuple):
        for item in data.items() if isinstance(data, Mapping) else data:
            yield from strings(item)


def _map_strings(data: Any, change: Callable[[str, str | None], str], key: str | None = None) -> Any:
    if isinstance(data, str):
        return data if key == "role" and data.isalpha() else change(data, key)
    if isinstance(data, Mapping):
        return {change(name, None): _map_strings(item, change, name) for name, item in data.items()}
    return [_map_strings(item, change) for item in data] if isinstance(data, list | tuple) else data


def _any_of(names: list[str]) -> str:
    """A pattern for sorted names in the form of a trie, since a tokenizer may have thousands."""
    branches = [
        re.escape(first) + _any_of([name[1:] for name in group])
        for first, group in itertools.groupby(filter(None, names), key=lambda name: name[0])
    ]
    optional = "?" if "" in names else ""
    return (
        f"(?:{'|'.join(branches)}){optional}"
        if branches and (optional or branches[1:])
        else "".join(branches)
    )
