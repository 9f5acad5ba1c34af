"""OpenAI's routes. The server cancels a handler whose client has gone, and that ends its generation."""

import contextlib

from aiohttp import hdrs, web

from infire_jax.errors import InvalidRequest
from infire_jax.rpc.wire import SESSION_KEY
from infire_serve.http.errors import ACCEPTED_AS, REQUEST_ID
from infire_serve.openai import fields
from infire_serve.openai.api import Call, OpenAiApi
from infire_serve.openai.bodies import encode
from infire_serve.openai.errors import describe

CALLER = web.RequestKey("caller", str)  # the API key that a request came with, if the server has keys

_STREAM_HEADERS = {
    hdrs.CONTENT_TYPE: "text/event-stream; charset=utf-8",
    hdrs.CACHE_CONTROL: "no-cache",
    "X-Accel-Buffering": "no",  # or nginx would hold the chunks back
}


def routes(api: OpenAiApi) -> list[web.RouteDef]:
    async def generate(request: web.Request) -> web.StreamResponse:
        labels = (request.headers.get(name, "") for name in (REQUEST_ID, SESSION_KEY))
        call = await api.prepare(request.path, await _body(request), *labels, caller=request[CALLER])
        request[ACCEPTED_AS] = call.request_id
        if call.ask.stream:
            return await _stream(request, call)
        headers = {REQUEST_ID: call.request_id}
        return web.Response(body=await call.whole(), content_type="application/json", headers=headers)

    async def models(request: web.Request) -> web.Response:
        return web.json_response(api.models())

    async def model(request: web.Request) -> web.Response:
        return web.json_response(api.model(request.match_info["name"]))

    return [
        web.post(fields.COMPLETIONS, generate),
        web.post(fields.CHAT, generate),
        web.get("/v1/models", models),
        web.get("/v1/models/{name:.+}", model),
    ]


async def _body(request: web.Request) -> bytes:
    try:
        return await request.read()
    except (web.RequestPayloadError, ConnectionError):
        raise InvalidRequest("the body was cut short, or is not encoded as its headers say") from None


async def _stream(request: web.Request, call: Call) -> web.StreamResponse:
    response = web.StreamResponse(headers={**_STREAM_HEADERS, REQUEST_ID: call.request_id})

    async def send(data: bytes) -> None:
        await response.write(b"data: " + data + b"\n\n")

    async with contextlib.aclosing(call.chunks()) as chunks:
        first = await anext(chunks)  # until here, a failure can still have a status of its own
        with contextlib.suppress(ConnectionError):  # a write can fail just before the handler is cancelled
            await response.prepare(request)
            try:
                await send(first)
                async for chunk in chunks:
                    await send(chunk)
            except ConnectionError:
                raise
            except Exception as error:
                await send(encode(describe(error)[1]))
            await send(b"[DONE]")
    return response
