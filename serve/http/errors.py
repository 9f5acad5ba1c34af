"""Gives every failure of an HTTP request OpenAI's shape."""

from aiohttp import hdrs, web
from aiohttp.typedefs import Handler

from serve.openai.errors import TooLarge, UnknownUrl, describe, error_body

_HEADERS = {
    401: {hdrs.WWW_AUTHENTICATE: "Bearer"},
    429: {hdrs.RETRY_AFTER: "1"},
    503: {hdrs.RETRY_AFTER: "1"},
}


def error_response(error: Exception) -> web.Response:
    status, body = describe(error)
    return web.json_response(body, status=status, headers=_HEADERS.get(status))


@web.middleware
async def shape_errors(request: web.Request, handler: Handler) -> web.StreamResponse:
    try:
        return await handler(request)
    except web.HTTPNotFound:
        hint = "" if request.path.startswith("/v1/") else "; an OpenAI client's base URL ends in /v1"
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
