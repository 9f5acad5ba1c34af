"""What a schema demands of a string, as Lark terminals for text with no quotes and no escapes."""

import re

import llguidance

from infire_jax.errors import InvalidRequest
from infire_jax.text.grammar import rules
from infire_jax.text.grammar.branches import listed_values
from infire_jax.text.grammar.places import Branch

ANY = "/(?s:.*)/"

_LEAP_YEAR = "[0-9]{2}(0[48]|[2468][048]|[13579][26])|([02468][048]|[13579][26])00"
_DAY = "(0[1-9]|1[0-2])-(0[1-9]|1[0-9]|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31"
_DATE = f"([0-9]{{4}}-({_DAY})|({_LEAP_YEAR})-02-29)"
_MINUTE = "([01][0-9]|2[0-3]):[0-5][0-9]"
_TIME = rf"{_MINUTE}:[0-5][0-9](\.[0-9]+)?(Z|[+-]{_MINUTE})"
_SPAN = "T([0-9]+H([0-9]+M([0-9]+S)?)?|[0-9]+M([0-9]+S)?|[0-9]+S)"
_LABEL = "[A-Za-z0-9]([A-Za-z0-9-]{0,61}[A-Za-z0-9])?"
_HOST = rf"{_LABEL}(\.{_LABEL})*"
_ATOM = "[A-Za-z0-9!#$%&'*+/=?^_`{|}~-]+"
_OCTET = "(25[0-5]|2[0-4][0-9]|1[0-9]{2}|[1-9]?[0-9])"
_HEX = "[0-9A-Fa-f]"
_GROUP = _HEX + "{1,4}"
_IN_URI = f"([A-Za-z0-9._~!$&'()*+,;=:@/?-]|%{_HEX}{{2}})*"


def _groups(most: int) -> str:
    return f"({_GROUP}(:{_GROUP}){{0,{most - 1}}})?" if most else ""


_FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}T{_TIME}",
    "duration": f"P(([0-9]+Y([0-9]+M([0-9]+D)?)?|[0-9]+M([0-9]+D)?|[0-9]+D)({_SPAN})?|{_SPAN}|[0-9]+W)",
    "email": rf"{_ATOM}(\.{_ATOM})*@{_HOST}",
    "hostname": _HOST,
    "ipv4": rf"{_OCTET}(\.{_OCTET}){{3}}",
    "ipv6": "|".join([f"{_GROUP}(:{_GROUP}){{7}}", *(f"{_groups(n)}::{_groups(7 - n)}" for n in range(8))]),
    "uuid": f"{_HEX}{{8}}(-{_HEX}{{4}}){{3}}-{_HEX}{{12}}",
    "uri": f"[A-Za-z][A-Za-z0-9+.-]*:{_IN_URI}(#{_IN_URI})?",
}
_PATTERN_TOKEN = re.compile(r"(?s)\\.|\[\^?\]?(?:\\.|[^\]\\])*\]|.")


def conditions(branch: Branch) -> list[str]:
    """Terminals, all of which a string of this branch matches."""
    found = [_anywhere(pattern) for pattern in branch.all("pattern", str)]
    for name in branch.all("format", str):
        if name not in _FORMATS:
            raise InvalidRequest(f"the structure cannot be enforced: unknown format {name}")
        found.append(rules.regex(_FORMATS[name]))
    least = int(max(branch.all("minLength", int | float), default=0))
    most = min(map(int, branch.all("maxLength", int | float)), default="")
    if least or most != "":
        found.append(f"/(?s:.{{{least},{most}}})/")
    if (values := listed_values(branch)) is not None:
        found.append(f"({rules.choices(value for value in values if isinstance(value, str))})")
    return found or [ANY]


def _anywhere(pattern: str) -> str:
    """A schema's pattern may match any part of a string, unless it is anchored."""
    options, depth = [list[str]()], 0
    for token in _PATTERN_TOKEN.findall(pattern):
        depth += (token == "(") - (token == ")")
        if token == "|" and not depth:
            options.append([])
        else:
            options[-1].append(token)
    whole = []
    for tokens in options:
        first, last = tokens[:1] == ["^"], tokens[-1:] == ["$"]
        inner = tokens[first : len(tokens) - last]
        if not {"^", "$", r"\A", r"\z"}.isdisjoint(inner):
            raise InvalidRequest(
                "the structure cannot be enforced: in this model's calls, a pattern may have ^ and $ "
                "only at its ends"
            )
        whole.append(f"{'' if first else '(?s:.*)'}(?:{''.join(inner)}){'' if last else '(?s:.*)'}")
    return f"/{llguidance.regex_to_lark('|'.join(whole), 'dw')}/"
