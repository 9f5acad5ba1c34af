"""OpenAI's routes. The server cancels a handler whose client has gone, and that ends its generation."""

import contextlib

from aiohttp import HttpVersion11, hdrs, web

from infire_jax.errors import InvalidRequest
from infire_jax.rpc.wire import MAX_REQUEST_BYTES, SESSION_KEY
from infire_serve.http.connections import WRITE_BYTES
from infire_serve.http.errors import ACCEPTED_AS, REQUEST_ID
from infire_serve.openai import fields
from infire_serve.openai.api import Call, OpenAiApi
from infire_serve.openai.bodies import encode
from infire_serve.openai.errors import describe
from infire_serve.operations.admission import Admission, Ticket

CALLER = web.RequestKey("caller", str)  # the API key that a request came with, if the server has keys

_STREAM_HEADERS = {
    hdrs.CONTENT_TYPE: "text/event-stream; charset=utf-8",
    hdrs.CACHE_CONTROL: "no-cache",
    "X-Accel-Buffering": "no",  # or nginx would hold the chunks back
}


def routes(api: OpenAiApi, admission: Admission) -> list[web.RouteDef]:
    async def generate(request: web.Request) -> web.StreamResponse:
        with admission.admit(request[CALLER]) as ticket:
            labels = (request.headers.get(name, "") for name in (REQUEST_ID, SESSION_KEY))
            call = await api.prepare(ticket, request.path, await _body(request, ticket), *labels)
            request[ACCEPTED_AS] = call.request_id
            return await (_stream if call.ask.stream else _whole)(request, call)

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


async def _body(request: web.Request, ticket: Ticket) -> bytes:
    body = bytearray()
    try:
        async with ticket.uploading():
            async for piece in request.content.iter_any():
                if len(body) + len(piece) > MAX_REQUEST_BYTES:
                    raise web.HTTPRequestEntityTooLarge(MAX_REQUEST_BYTES, len(body) + len(piece))
                ticket.grow(len(piece))
                body += piece
    except (web.RequestPayloadError, ConnectionError):
        raise InvalidRequest("the body was cut short, or is not encoded as its headers say") from None
    return bytes(body)


async def _whole(request: web.Request, call: Call) -> web.StreamResponse:
    """Send a reply from within the handler, so that it counts as open until the caller has taken it."""
    body = await call.whole()
    response = web.StreamResponse(
        headers={REQUEST_ID: call.request_id, hdrs.CONTENT_TYPE: "application/json"}
    )
    response.content_length = len(body)
    with contextlib.suppress(ConnectionError):
        await response.prepare(request)
        await _write(response, body)
        await response.write_eof()
    return response


async def _write(response: web.StreamResponse, data: bytes) -> None:
    # In slices, since TLS takes one write of any size at once, and then hides how much the caller has read.
    for start in range(0, len(data), WRITE_BYTES):
        await response.write(data[start : start + WRITE_BYTES])


async def _stream(request: web.Request, call: Call) -> web.StreamResponse:
    response = web.StreamResponse(headers={**_STREAM_HEADERS, REQUEST_ID: call.request_id})
    if request.version < HttpVersion11:  # it has no chunks, so only the close ends a stream
        response.force_close()

    async def send(*events: bytes) -> None:
        await _write(response, b"data: %s\n\n" % b"\n\ndata: ".join(events))

    async with contextlib.aclosing(call.chunks()) as batches:
        first = await anext(batches)  # until here, a failure can still have a status of its own
        with contextlib.suppress(ConnectionError):  # a write can fail just before the handler is cancelled
            await response.prepare(request)
            try:
                await send(*first)
                async for chunks in batches:
                    await send(*chunks)
            except ConnectionError:
                raise
            except Exception as error:
                await send(encode(describe(error)[1]))
            await response.write_eof(b"data: [DONE]\n\n")
    return response
