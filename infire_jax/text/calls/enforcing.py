"""The grammar of a reply with calls."""

import itertools
import re
from collections.abc import Iterable, Mapping
from typing import Any

from infire_jax.text.calls.formats import CallFormat, parts
from infire_jax.text.calls.notation_grammar import arguments_rules
from infire_jax.text.grammar import rules

_FIELDS = {"{id}": "/[A-Za-z0-9]{9}/", "{number}": "/[0-9]{1,4}/"}
_JSON_TOKEN = re.compile(r'"[^"]*"|[,:] |.')
_TEXT = "/(?s:.*)/"


def calls_grammar(
    call_format: CallFormat,
    special: Mapping[str, int],
    schemas: Mapping[str, Mapping[str, Any]],
    *,
    parallel: bool,
    required: bool,
    constraint: str | None,
) -> str:
    """The grammar of a reply with calls. `special` has the special tokens, and `schemas` the arguments.

    Unless a call is `required`, the reply may be the `constraint` in its place. Where there is none it may be
    any text, also before the calls.
    """

    def text(whole: str) -> str:
        # The lexer never goes back, so a call that begins as a reply in JSON may is cut where JSON is.
        pieces = [whole] if call_format.trigger else _JSON_TOKEN.findall(whole)
        return " ".join(map(rules.literal, pieces))

    def expression(sequence: Iterable[str], arguments: str = "") -> str:
        others = {marker: f"<[{token}]>" for marker, token in special.items()}
        others |= {**_FIELDS, "{arguments}": arguments}
        runs = itertools.groupby(sequence, key=others.__contains__)
        return " ".join(
            " ".join(map(others.__getitem__, run)) if other else text("".join(run)) for other, run in runs
        )

    def any_call(before: str, skip: int = 0) -> str:
        options = []
        for index, name in enumerate(schemas):
            call = [name if part == "{name}" else part for part in call_format.spelled_out]
            options.append(expression([*parts(before), *call][skip:], f"arguments_{index}"))
        return f"({' | '.join(options)})"

    def calls(skip: int = 0) -> str:
        more = f"{any_call(call_format.separator)}*" if parallel and call_format.parallel else ""
        return f"{any_call(call_format.opening, skip)} {more} {expression(parts(call_format.closing))}"

    trigger, lines = call_format.trigger, []
    if required:
        lines.append(f"start: {calls()}")
    elif constraint:
        lines += [f"start: structure | {calls()}", f"structure: {constraint}"]
    elif call_format.channels:
        lines += [f"start: TEXT | {calls()}", f"TEXT: {_TEXT}"]
    elif trigger is None:
        options = ["TEXT", calls()]
        if call_format.wrapper:
            opening, closing = call_format.wrapper
            wrapped = f"({expression([closing])})? {calls()} ({expression([closing])})?"
            if opening in special:
                options.append(f"TEXT? {expression([opening])} {wrapped}")
            else:
                options.append(f"text {wrapped}")
                lines.append(rf"text[lazy]: (TEXT | /\s*/) {rules.literal(opening)}")
        lines += [f"start: {' | '.join(options)}", r"TEXT: /\s*[^\s{](?s:.*)/"]
    else:
        options = ["TEXT", f"TEXT {calls()}"] if trigger in special else ["TEXT"]
        spellings = [each for each in (trigger, call_format.alias) if each and each not in special]
        if spellings:  # the text must end at the first of them, or it would take the calls in
            options.append(f"text {calls(skip=1)}")
            lines.append(f"text[lazy]: TEXT ({rules.choices(spellings)})")
        lines += [f"start: {' | '.join(options)}", f"TEXT: {_TEXT}"]
    for index, schema in enumerate(schemas.values()):
        lines += arguments_rules(f"arguments_{index}", call_format.notation, special, schema)
    return "\n".join(lines)
