"""The OpenAI endpoints, from a body's bytes to the bytes of its answer."""

import dataclasses
import functools
import secrets
import time
from collections.abc import AsyncGenerator, Callable, Iterator, Sequence
from typing import Any

from infire_jax.errors import InvalidRequest, Unavailable
from infire_jax.frontend import values
from infire_jax.frontend.text_engine import TextEngine
from infire_jax.frontend.validator import Job
from infire_serve import reply_size
from infire_serve.async_results import Results
from infire_serve.openai import requests
from infire_serve.openai.bodies import Body, encode, parse
from infire_serve.openai.errors import UnknownModel, describe
from infire_serve.openai.replies import Reply
from infire_serve.openai.requests import Ask
from infire_serve.operations.admission import Ticket

PROMPT_BYTES = 512  # that each further prompt of a list takes in memory, however short it is


@dataclasses.dataclass(frozen=True)
class Call:
    """A valid request that has not started. Cancelling the task that waits for it frees its samples."""

    ask: Ask
    request_id: str
    _ticket: Ticket
    _text_engine: TextEngine
    _jobs: Sequence[Job]
    _reply: Reply

    async def whole(self) -> bytes:
        with Results(self._ticket, self._text_engine, self._jobs, stream=False) as results:
            by_index = {index: result async for batch in results for index, result in batch}
        ordered = [by_index[index] for index in range(len(by_index))]
        write = functools.partial(self._reply.whole, ordered)
        return await self._ticket.write(write, reply_size.items_in(ordered, self.ask.repeats_prompt))

    async def chunks(self) -> AsyncGenerator[list[bytes], None]:
        """The stream's chunks: each time all that are ready, so that they can share a write."""
        ask, reply = self.ask, self._reply
        items: dict[int, int] = {}
        with Results(self._ticket, self._text_engine, self._jobs, stream=True) as results:
            async for batch in results:
                chunks: list[bytes] = []
                for prompt, delta in batch:
                    if ask.repeats_prompt and not reply.has_begun(prompt, delta.index):
                        write = functools.partial(reply.chunks, prompt, delta)
                        if delta.prompt_token_ids:  # each of its samples begins with as much
                            items[prompt] = reply_size.items_in([delta], repeats_prompt=True)
                        yield chunks + await self._ticket.write(write, items[prompt])
                        chunks = []
                    else:
                        chunks += reply.chunks(prompt, delta)
                if chunks:
                    yield chunks
        if ask.final_usage:
            yield [reply.usage_chunk()]


class OpenAiApi:
    """Completions, chat and the list of models, for one engine.

    Args:
        ready: Gives the engine, or raises `Unavailable`.
        names: What requests may call the model. Default: the name that it was loaded by.
    """

    def __init__(self, ready: Callable[[], TextEngine], names: Sequence[str] = ()) -> None:
        self._ready, self._names = ready, tuple(names)
        self._created = int(time.time())

    def models(self) -> Body:
        return {"object": "list", "data": [self.model(name) for name in self._names_of(self._ready())]}

    def model(self, name: str) -> Body:
        text_engine = self._ready()
        return {
            "id": self._served(text_engine, name),
            "object": "model",
            "created": self._created,
            "owned_by": "infire",
            "root": text_engine.engine.info.model,
            "max_model_len": text_engine.engine.info.max_model_len,
            "lora": text_engine.engine.info.lora or None,
        }

    async def prepare(
        self, ticket: Ticket, url: str, data: bytes, request_id: str = "", session: str = ""
    ) -> Call:
        """Check the request, and every one of its prompts."""
        text_engine = self._ready()
        call = await ticket.run(lambda: self._prepare(ticket, text_engine, url, data, request_id, session))
        ticket.grow(PROMPT_BYTES * (len(call.ask.prompts) - 1))
        return call

    async def answer(self, ticket: Ticket, url: str, data: bytes, request_id: str) -> tuple[int, bytes]:
        """The status and the body, of an error too, for a row of a batch."""
        try:
            call = await self.prepare(ticket, url, data, request_id)
            if call.ask.stream:
                raise InvalidRequest("a row of a batch cannot stream; leave stream out", "stream")
            return 200, await call.whole()
        except Exception as error:
            status, body = describe(error)
            return status, encode(body)

    def _prepare(
        self, ticket: Ticket, text_engine: TextEngine, url: str, data: bytes, request_id: str, session: str
    ) -> Call:
        body, validator = parse(data), text_engine.validator
        request_id = request_id or body.get("request_id") or secrets.token_hex(8)
        try:
            ask = requests.read_ask(url, body)
            model = self._served(text_engine, body.get("model"))
            session = session or body.get("session_id") or ""
            each = validator.validate_each(ask.prompts, ask.params, request_id, session, ticket.caller)
            jobs = _jobs(ticket, ask, each)
        except InvalidRequest as error:
            error.param = requests.spelling(error.param, body)
            raise
        reply = Reply(ask, validator.tokenizer, model, request_id, text_engine.fingerprint)
        return Call(ask, request_id, ticket, text_engine, jobs, reply)

    def _names_of(self, text_engine: TextEngine) -> tuple[str, ...]:
        return self._names or (text_engine.engine.info.model,)

    def _served(self, text_engine: TextEngine, name: Any) -> str:
        names = self._names_of(text_engine)
        if name in (None, ""):
            return names[0]
        if name not in names:
            with values.blaming("model"):
                shown = values.text("model", name, 4096)
            raise UnknownModel(
                f"the model {shown!r} is not served; this is {' or '.join(map(repr, names))}, "
                "and --served-model-name gives it other names",
                "model",
            )
        return str(name)


def _jobs(ticket: Ticket, ask: Ask, validating: Iterator[Job]) -> Sequence[Job]:
    jobs: list[Job] = []
    try:
        for job in validating:
            if ticket.released:
                raise Unavailable("the caller has left")
            jobs.append(
                reply_size.with_max_tokens(job, ask.default_max_tokens or job.request.sampling.max_tokens)
            )
    except InvalidRequest as error:
        if len(ask.prompts) == 1:
            raise
        raise error.prefixed(f"prompt {len(jobs)}: ") from None
    echo = ask.echo or (ask.token_ids and not ask.chat)
    return reply_size.fitted(
        jobs, stream=ask.stream, echo=echo, fixed_length=ask.params.max_tokens is not None
    )
