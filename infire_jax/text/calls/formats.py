"""How each family of models writes its calls. One description serves prompt, grammar and parser."""

import dataclasses
import hashlib
import re
from collections.abc import Mapping, Sequence
from typing import Any

from infire_jax.text.calls.notations import Braced, Notation, Tagged

MARKER = re.compile(r"<[^<>]+>|\[[A-Z_]+\]")  # may be one special token, or plain text
_FIELD, _MARKER = re.compile(r"(\{[a-z]+\})"), re.compile(f"({MARKER.pattern})")


def parts(pattern: str) -> list[str]:
    """Markers, fields such as `{name}`, and the text between them."""
    return [part for piece in _FIELD.split(pattern) for part in _MARKER.split(piece) if part]


@dataclasses.dataclass(frozen=True, kw_only=True)
class CallFormat:
    """How a family writes calls: `opening`, then each `call` with `separator` between them, then `closing`.

    The fields of `call` are `{name}`, `{arguments}`, `{id}`, `{number}` (the call's place), and `{object}`:
    a JSON object with the name, and with the arguments under `key`.
    """

    name: str
    signs: tuple[str, ...]  # all of them are in the chat template's source
    call: str
    opening: str = ""
    separator: str = ""
    closing: str = ""
    key: str = "arguments"
    notation: Notation | None = None  # of `{arguments}`, if they are not JSON
    parallel: bool = True
    alias: str | None = None  # plain text that some models write in place of the trigger
    wrapper: tuple[str, str] | tuple[()] = ()  # markers that a model may put around calls with no trigger
    pythonic: bool = False  # the model may also write `[name(key=value), ...]`
    channels: bool = False  # harmony: a call is a message of its own, so no text comes before it
    ids: str = "{given}"  # as the template wants a call's id; `{digest}` is nine letters and digits

    @property
    def trigger(self) -> str | None:
        """The marker that begins the calls. Without one, they are a reply that begins with a brace."""
        first = parts(self.opening + self.call)[0]
        return first if MARKER.fullmatch(first) else None

    @property
    def markers(self) -> set[str]:
        texts = [self.opening, self.call, self.closing, *self.wrapper]
        texts += self.notation.texts if self.notation else ()
        return {part for text in texts for part in parts(text) if MARKER.fullmatch(part)}

    @property
    def spelled_out(self) -> list[str]:
        """The parts of `call`, with none that is `{object}`."""
        return parts(self.call.replace("{object}", f'{{"name": "{{name}}", "{self.key}": {{arguments}}}}'))

    def call_id(self, given: str, name: str, number: int) -> str:
        """A call's id in the template's form. One that already has that form is kept."""
        forms = {"given": ".*", "digest": "[A-Za-z0-9]{9}", "name": re.escape(name), "number": "[0-9]+"}
        if re.fullmatch(self.ids.format(**forms), given):
            return given
        digest = hashlib.blake2b(given.encode()).hexdigest()[:9]
        return self.ids.format(given=given, digest=digest, name=name, number=number)

    def write(self, calls: Sequence[Mapping[str, Any]], first_number: int = 0) -> str:
        written = []
        for number, call in enumerate(calls, first_number):
            function, notation = call["function"], self.notation
            fields = {
                "{name}": function["name"],
                "{arguments}": notation.write(function["arguments"]) if notation else call["written"],
                "{id}": call["id"],
                "{number}": str(number),
            }
            written.append("".join(fields.get(part, part) for part in self.spelled_out))
        return self.opening + self.separator.join(written) + self.closing


def _json_list(name: str, sign: str, opening: str, **more: Any) -> CallFormat:
    return CallFormat(
        name=name, signs=(sign,), opening=opening, call="{object}", separator=", ", closing="]", **more
    )


CALL_HEADER = "<|channel|>commentary to={recipient} <|constrain|>json<|message|>"
CHANNEL_TOKENS = ("<|start|>", "<|channel|>", "<|constrain|>", "<|message|>", "<|end|>", "<|call|>")

_OPENING, _CLOSING = "<｜tool▁calls▁begin｜>", "<｜tool▁calls▁end｜>"  # noqa: RUF001
_BEGIN, _BETWEEN, _END = "<｜tool▁call▁begin｜>", "<｜tool▁sep｜>", "<｜tool▁call▁end｜>"  # noqa: RUF001

# The first that fits a template is taken, or of those that differ only in whitespace, the one that it writes.
FORMATS = (
    CallFormat(
        name="qwen-xml",
        signs=("<tool_call>", "<function=", "<parameter="),
        call="<tool_call>\n<function={name}>\n{arguments}\n</tool_call>",
        separator="\n",
        notation=Tagged("<parameter=", ">\n", "\n</parameter>\n", "</function>", python_words=True),
    ),
    CallFormat(
        name="glm",
        signs=("<tool_call>", "<arg_key>"),
        call="<tool_call>{name}\n{arguments}",
        separator="\n",
        notation=Tagged("<arg_key>", "</arg_key>\n<arg_value>", "</arg_value>\n", "</tool_call>"),
    ),
    CallFormat(
        name="glm-compact",
        signs=("<tool_call>", "<arg_key>"),
        call="<tool_call>{name}{arguments}",
        notation=Tagged("<arg_key>", "</arg_key><arg_value>", "</arg_value>", "</tool_call>"),
    ),
    CallFormat(
        name="gemma4",
        signs=("<|tool_call>", '<|"|>'),
        call="<|tool_call>call:{name}{arguments}<tool_call|>",
        notation=Braced('<|"|>'),
    ),
    CallFormat(
        name="qwen", signs=("<tool_call>",), call="<tool_call>\n{object}\n</tool_call>", separator="\n"
    ),
    CallFormat(
        name="llama3",
        signs=("<|start_header_id|>", "parameters"),
        call="{object}",
        separator="; ",
        key="parameters",
        parallel=False,
        wrapper=("<|python_tag|>", "<|eom_id|>"),
    ),
    CallFormat(
        name="llama4",
        signs=("<|header_start|>", "parameters"),
        call="{object}",
        key="parameters",
        wrapper=("<|python_start|>", "<|python_end|>"),
        pythonic=True,
    ),
    CallFormat(
        name="mistral-ids",
        signs=("[TOOL_CALLS]", "[CALL_ID]"),
        call="[TOOL_CALLS]{name}[CALL_ID]{id}[ARGS]{arguments}",
        ids="{digest}",
    ),
    CallFormat(
        name="mistral-args",
        signs=("[TOOL_CALLS]", "[ARGS]"),
        call="[TOOL_CALLS]{name}[ARGS]{arguments}",
        ids="{digest}",
    ),
    _json_list("mistral-spaced", "[TOOL_CALLS] [", "[TOOL_CALLS] [", ids="{digest}"),
    _json_list("mistral", "[TOOL_CALLS]", "[TOOL_CALLS][", ids="{digest}"),
    _json_list("granite", "<|tool_call|>", "<|tool_call|>[", alias="<tool_call>"),
    CallFormat(
        name="deepseek-v3",
        signs=(_BEGIN, "```json"),
        opening=_OPENING,
        call=f"{_BEGIN}function{_BETWEEN}{{name}}\n```json\n{{arguments}}\n```{_END}",
        separator="\n",
        closing=_CLOSING,
    ),
    CallFormat(
        name="deepseek-v3.1",
        signs=(_BEGIN,),
        opening=_OPENING,
        call=f"{_BEGIN}{{name}}{_BETWEEN}{{arguments}}{_END}",
        closing=_CLOSING,
    ),
    CallFormat(
        name="kimi",
        signs=("tool_declare", "<|im_middle|>"),
        opening="<|tool_calls_section_begin|>",
        call="<|tool_call_begin|>functions.{name}:{number}"
        "<|tool_call_argument_begin|>{arguments}<|tool_call_end|>",
        closing="<|tool_calls_section_end|>",
        ids="functions.{name}:{number}",
    ),
    CallFormat(
        name="harmony",
        signs=("<|channel|>", "<|call|>", "commentary"),
        call=CALL_HEADER.format(recipient="functions.{name}") + "{arguments}",
        parallel=False,
        channels=True,
    ),
)
