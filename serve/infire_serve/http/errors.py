"""Gives every failure of an HTTP request OpenAI's shape, and an id by which the log knows it."""

import contextlib
import logging
import secrets

from aiohttp import hdrs, web
from aiohttp.typedefs import Handler

from infire_jax.errors import InvalidRequest
from infire_jax.frontend import values
from infire_serve.openai.errors import TooLarge, UnknownUrl, describe, error_body

logger = logging.getLogger("infire_jax")

REQUEST_ID = "X-Request-Id"
ACCEPTED_AS = web.RequestKey("accepted_as", str)  # the id of a request that has passed the validator
OPEN_PATHS = ("/health", "/metrics")  # probes and scrapers have no key, and would fill the log
_HEADERS = {
    401: {hdrs.WWW_AUTHENTICATE: "Bearer"},
    429: {hdrs.RETRY_AFTER: "1"},
    503: {hdrs.RETRY_AFTER: "1"},
}


def error_response(error: Exception) -> web.Response:
    status, body = describe(error)
    return web.json_response(body, status=status, headers=_HEADERS.get(status))


@web.middleware
async def log_errors(request: web.Request, handler: Handler) -> web.StreamResponse:
    """Log a failed request by its status alone, since a message may quote the request."""
    response = await handler(request)
    if response.status >= 400 and request.path not in OPEN_PATHS:
        response.headers[REQUEST_ID] = name = request.get(ACCEPTED_AS) or _id_of_refused(request)
        logger.info("request %s: HTTP %d to %s", name, response.status, request.remote)
    return response


def _id_of_refused(request: web.Request) -> str:
    with contextlib.suppress(InvalidRequest):
        if chosen := values.label(REQUEST_ID, request.headers.get(REQUEST_ID, "")):
            return chosen
    return secrets.token_hex(8)


@web.middleware
async def shape_errors(request: web.Request, handler: Handler) -> web.StreamResponse:
    try:
        return await handler(request)
    except web.HTTPNotFound:
        routes = sorted({route.canonical for route in request.app.router.resources()})
        hint = f"; there are {', '.join(routes)}"
        if f"/v1{request.path}" in routes:
            hint = "; an OpenAI client's base URL ends in /v1"
        return error_response(UnknownUrl(f"there is no route {request.method} {request.path}{hint}"))
    except web.HTTPRequestEntityTooLarge:
        return error_response(TooLarge(f"the body is over the limit of {request.client_max_size} bytes"))
    except web.HTTPMethodNotAllowed as error:
        message = f"{request.path} takes {' or '.join(sorted(error.allowed_methods))}, not {request.method}"
        body = error_body(error.status, "method_not_allowed", message)
        return web.json_response(body, status=error.status, headers={hdrs.ALLOW: error.headers[hdrs.ALLOW]})
    except web.HTTPException as error:
        body = error_body(error.status, error.reason.lower().replace(" ", "_"), error.text or error.reason)
        return web.json_response(body, status=error.status)
    except Exception as error:
        return error_response(error)
