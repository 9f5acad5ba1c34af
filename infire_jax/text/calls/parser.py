"""Takes the calls out of a reply's text, as it is streamed."""

import json
import re
from collections.abc import Collection, Iterable, Mapping
from typing import NoReturn, TypeAlias

from infire_jax.text.calls.formats import CallFormat, parts

Call: TypeAlias = tuple[str, str]  # the name, and the arguments as the model wrote them

_FIELDS = {"{name}": r"[\w.-]+", "{id}": r"\w+", "{number}": r"\d+"}


class CallParser:
    """Text flows until calls begin. From there on it is held, and read when the reply ends.

    Whatever is not a well-formed call of one of the `names` stays text.
    """

    def __init__(self, call_format: CallFormat, special: Mapping[str, int], names: Collection[str]) -> None:
        self._format, self._names = call_format, names
        # A special marker is written as a lone surrogate, which no decoded text can pass for.
        self._signs = {marker: chr(0xD800 + index) for index, marker in enumerate(special)}
        self._by_token = {token: self._signs[marker] for marker, token in special.items()}
        self._no_signs = dict.fromkeys(map(ord, self._signs.values()))
        trigger = call_format.trigger
        first = self._signs.get(trigger, trigger) if trigger else "{"
        self._triggers = [first, call_format.alias] if call_format.alias else [first]
        self._trigger = re.compile("|".join(map(re.escape, self._triggers)))
        self._held = ""
        self._in_calls = self._only_text = False

    def sign(self, token: int) -> str:
        """What to push for a token that has no text."""
        return self._by_token.get(token, "")

    def push(self, text: str) -> str:
        """The text that can no longer be part of a call, or of the whitespace before one."""
        if self._only_text:
            return text
        self._held += text
        if self._in_calls:
            return ""
        held = self._held
        if self._format.trigger is None and held.lstrip()[:1] not in ("", "{"):
            self._only_text, self._held = True, ""
            return held
        found = self._trigger.search(held)
        self._in_calls = found is not None
        shown = held[: found.start() if found else self._unfinished_trigger(held)].rstrip()
        self._held = held[len(shown) :]
        return shown.translate(self._no_signs)

    def finish(self) -> tuple[str, list[Call]]:
        held, done, search = self._held, 0, 0
        texts: list[str] = []
        calls: list[Call] = []
        while trigger := self._trigger.search(held, search):
            start = trigger.start()
            found, end = self._read_calls(held, start)
            if found:
                texts.append(held[done:start].rstrip())
                calls += found
                done = end
            elif self._format.trigger is None:
                break
            search = max(done, start + 1)
        rest = held[done:].translate(self._no_signs)
        texts.append("" if calls and rest.isspace() else rest)
        return "".join(texts).translate(self._no_signs), calls

    def _unfinished_trigger(self, text: str) -> int:
        """Where one may be beginning; the text's end if none is."""
        tails = range(max(0, len(text) - max(map(len, self._triggers))), len(text) + 1)
        return next(tail for tail in tails if any(each.startswith(text[tail:]) for each in self._triggers))

    def _read_calls(self, text: str, start: int) -> tuple[list[Call], int]:
        """The calls that follow one another from `start` on, and where they end."""
        cursor, calls, end = _Cursor(text, start), [], start
        try:
            self._read(cursor, parts(self._format.opening))
            while True:
                calls.append(self._read_call(cursor))
                end = cursor.at
                cursor.match("[,;]?")
        except (ValueError, RecursionError):
            cursor.at = end
        try:
            self._read(cursor, parts(self._format.closing))
        except ValueError:
            cursor.at = end
        return calls, cursor.at

    def _read_call(self, cursor: "_Cursor") -> Call:
        fields = self._read(cursor, parts(self._format.call))
        name, arguments = fields.get("{name}"), fields.get("{arguments}")
        if "{object}" in fields:
            members = _Cursor(fields["{object}"], 0).members()
            name = json.loads(members.get("name", "null"))
            arguments = members.get("arguments") or members.get("parameters")
            if arguments is None and len(members) == 1:  # with other keys it is more likely an answer in JSON
                arguments = "{}"
        if not isinstance(name, str) or name not in self._names or not arguments or arguments[0] != "{":
            raise ValueError
        return name, arguments.translate(self._no_signs)

    def _read(self, cursor: "_Cursor", pattern: Iterable[str]) -> dict[str, str]:
        fields = {}
        for part in pattern:
            if part in ("{object}", "{arguments}"):
                fields[part] = cursor.value()
            elif part in _FIELDS:
                fields[part] = cursor.match(_FIELDS[part])
            elif part == self._format.trigger:
                cursor.match(self._trigger.pattern)
            else:
                cursor.skip(self._signs.get(part, part))
        return fields


def _not_json(constant: str) -> NoReturn:
    raise ValueError


class _Cursor:
    """Each step passes over whitespace first, and raises `ValueError` where the text does not fit."""

    _decoder = json.JSONDecoder(parse_int=str, parse_constant=_not_json)  # `int` refuses very many digits

    def __init__(self, text: str, at: int) -> None:
        self.text, self.at = text, at

    def match(self, pattern: str) -> str:
        found = re.compile(rf"\s*({pattern})").match(self.text, self.at)
        if found is None:
            raise ValueError
        self.at = found.end()
        return found[1]

    def skip(self, literal: str) -> None:
        """The text may end within it: a call whose last marker is cut short is still a call."""
        for character in "".join(literal.split()):
            self.match(rf"{re.escape(character)}|\Z")

    def value(self) -> str:
        """The text of one JSON value."""
        self.match("")
        start, self.at = self.at, self._decoder.raw_decode(self.text, self.at)[1]
        return self.text[start : self.at]

    def members(self) -> dict[str, str]:
        """The text of each value of an object that is known to be valid JSON."""
        members = {}
        self.match("{")
        while not self.match("}?"):
            key = json.loads(self.value())
            self.match(":")
            members[key] = self.value()
            self.match(",?")
        return members
