"""A row of a job, and how each kind of record becomes one."""

import dataclasses
import functools
import hashlib
import json
import logging
import reprlib
from collections.abc import Mapping
from typing import Any

from infire_jax.errors import InvalidRequest
from infire_jax.frontend import values
from infire_jax.lines import parse_record
from infire_serve.openai.fields import CHAT, COMPLETIONS, FIELDS

logger = logging.getLogger("infire_jax")

ID_PREFIX = "infire-"
MAX_DEPTH = 256  # of lists and objects, far below where `json` runs out of stack
_MAX_WARNINGS = 10


@dataclasses.dataclass(frozen=True)
class Row:
    """A request, or else the `problem` that kept its line from being one."""

    line: int
    custom_id: str | None = None
    url: str = ""
    body: str = "{}"  # JSON
    problem: str | None = None

    @functools.cached_property
    def id(self) -> str:
        """The id that matches an answer to this row in a later run. Outputs store it, so it cannot change."""
        asked = {name: value for name, value in json.loads(self.body).items() if value is not None}
        canonical = json.dumps([self.custom_id, self.url, asked, self.problem], sort_keys=True)
        return ID_PREFIX + hashlib.sha256(canonical.encode()).hexdigest()[:24]


@dataclasses.dataclass
class RowMaker:
    prompt_name: str
    chat: bool  # whether a plain prompt is a user's message
    defaults: Mapping[str, Any]
    _unused: set[str] = dataclasses.field(default_factory=set)

    def from_json(self, line: int, text: str) -> Row:
        try:
            record = parse_record(text)
        except InvalidRequest as error:
            return Row(line, problem=str(error))
        return self.from_record(line, record)

    def from_record(self, line: int, record: Mapping[str, Any]) -> Row:
        custom_id = None
        try:
            custom_id = _custom_id(record.get("custom_id"))
            url, body = self._request({name: value for name, value in record.items() if value is not None})
            check_depth(body)
            unset = {name: value for name, value in self.defaults.items() if body.get(name) is None}
            return Row(line, custom_id, url, json.dumps(body | unset))
        except InvalidRequest as error:
            return Row(line, custom_id, problem=str(error))

    def warn_unused(self, name: str) -> None:
        if name not in self._unused and len(self._unused) < _MAX_WARNINGS:
            self._unused.add(name)
            logger.warning(
                "the input has %s, which is not part of a request and is left out", reprlib.repr(name)
            )

    def _request(self, record: dict[str, Any]) -> tuple[str, dict[str, Any]]:
        if self.prompt_name in record and "messages" in record:
            raise InvalidRequest(f"it has both {self.prompt_name} and messages")
        if self.prompt_name in record or "messages" in record:
            return self._plain(record)
        if "body" not in record:
            keys = reprlib.repr(list(record))
            raise InvalidRequest(f"it has no {self.prompt_name}, messages or body, only {keys}")
        if not isinstance(body := record["body"], dict):
            values.refuse("body", "a JSON object", body)
        if record.get("method", "POST") not in ("POST", "post"):
            values.refuse("method", "POST", record["method"])
        url = record.get("url", CHAT if "messages" in body else COMPLETIONS)
        if url not in (COMPLETIONS, CHAT):
            values.refuse("url", f"{COMPLETIONS} or {CHAT}", url)
        return url, body

    def _plain(self, record: dict[str, Any]) -> tuple[str, dict[str, Any]]:
        # Such a record often comes from a data set, with a label or the like beside its prompt.
        prompt, body = record.pop(self.prompt_name, None), {}
        for name, value in record.items():
            if name != "prompt" and any(name in fields for fields in FIELDS.values()):
                body[name] = value
            elif name != "custom_id":
                self.warn_unused(name)
        if prompt is None:
            return CHAT, body
        if not self.chat:
            return COMPLETIONS, {"prompt": prompt, "max_tokens": None} | body  # not OpenAI's default of 16
        if not values.text("with --chat, a prompt", prompt):
            raise InvalidRequest("the prompt is empty")
        return CHAT, {"messages": [{"role": "user", "content": prompt}]} | body


def check_depth(value: Any) -> None:
    """Refuse JSON that was read here, but might fail to be written or read again deeper in the stack."""
    level = [value]
    for _ in range(MAX_DEPTH + 1):
        if not (nests := [each for each in level if isinstance(each, dict | list)]):
            return
        level = [each for nest in nests for each in (nest.values() if isinstance(nest, dict) else nest)]
    raise InvalidRequest(f"its JSON is nested too deeply, with more than {MAX_DEPTH} levels")


def _custom_id(value: Any) -> str | None:
    if value in (None, ""):
        return None
    return str(value) if values.is_whole_number(value) else values.text("custom_id", value)
