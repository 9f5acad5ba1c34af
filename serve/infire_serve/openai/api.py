"""The OpenAI endpoints, from a body's bytes to the bytes of its answer."""

import asyncio
import contextlib
import dataclasses
import functools
import secrets
import time
from collections.abc import AsyncGenerator, Callable, Sequence
from typing import Any

from infire_jax.errors import InvalidRequest
from infire_jax.frontend import values
from infire_jax.frontend.text_engine import TextEngine
from infire_jax.frontend.validator import Job, Validator
from infire_serve.openai import fan_out, requests
from infire_serve.openai.bodies import Body, encode, parse
from infire_serve.openai.errors import UnknownModel, describe
from infire_serve.openai.replies import Reply
from infire_serve.openai.requests import Ask


@dataclasses.dataclass(frozen=True)
class Call:
    """A valid request that has not started. Cancelling the task that waits for it frees its samples."""

    ask: Ask
    request_id: str
    _text_engine: TextEngine
    _jobs: Sequence[Job]
    _reply: Reply

    async def whole(self) -> bytes:
        async with contextlib.aclosing(fan_out.results(self._text_engine, self._jobs, False)) as arrivals:
            results = {index: result async for index, result in arrivals}
        ordered = [results[index] for index in range(len(results))]
        return await asyncio.to_thread(lambda: encode(self._reply.whole(ordered)))

    async def chunks(self) -> AsyncGenerator[bytes, None]:
        scores_prompt = self.ask.params.prompt_logprobs is not None  # such a chunk is as long as the prompt
        async with contextlib.aclosing(fan_out.results(self._text_engine, self._jobs, True)) as arrivals:
            async for arrival in arrivals:
                write = functools.partial(self._reply.chunks, *arrival)
                for chunk in await asyncio.to_thread(write) if scores_prompt else write():
                    yield encode(chunk)
        if self.ask.final_usage:
            yield encode(self._reply.usage_chunk())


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
        self, url: str, data: bytes, request_id: str = "", session: str = "", *, caller: str = ""
    ) -> Call:
        """Check the request, and every one of its prompts. `caller` is the API key that it came with."""
        return await asyncio.to_thread(self._prepare, self._ready(), url, data, request_id, session, caller)

    async def answer(self, url: str, data: bytes, request_id: str, caller: str = "") -> tuple[int, bytes]:
        """The status and the body, of an error too, for a row of a batch."""
        try:
            call = await self.prepare(url, data, request_id, caller=caller)
            if call.ask.stream:
                raise InvalidRequest("a row of a batch cannot stream; leave stream out", "stream")
            return 200, await call.whole()
        except Exception as error:
            status, body = describe(error)
            return status, encode(body)

    def _prepare(
        self, text_engine: TextEngine, url: str, data: bytes, request_id: str, session: str, caller: str
    ) -> Call:
        body, validator = parse(data), text_engine.validator
        request_id = request_id or body.get("request_id") or secrets.token_hex(8)
        try:
            ask = requests.read_ask(url, body)
            model = self._served(text_engine, body.get("model"))
            session = session or body.get("session_id") or ""
            jobs = [
                _job(validator, ask, index, request_id, session, caller) for index in range(len(ask.prompts))
            ]
        except InvalidRequest as error:
            error.param = requests.spelling(error.param, body)
            raise
        reply = Reply(ask, validator.tokenizer, model, request_id, text_engine.fingerprint)
        return Call(ask, request_id, text_engine, jobs, reply)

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


def _job(validator: Validator, ask: Ask, index: int, request_id: str, session: str, caller: str) -> Job:
    try:
        job = validator.validate(ask.prompts[index], ask.params, request_id, session, caller)
    except InvalidRequest as error:
        if len(ask.prompts) == 1:
            raise
        raise error.prefixed(f"prompt {index}: ") from None
    sampling = job.request.sampling
    if ask.default_max_tokens is None or sampling.max_tokens <= ask.default_max_tokens:
        return job
    sampling = dataclasses.replace(sampling, max_tokens=ask.default_max_tokens)
    return dataclasses.replace(job, request=dataclasses.replace(job.request, sampling=sampling))
