"""Checks a server's answer to a row, so that the job and its later runs can rely on what they read of it."""

import json
from typing import Any

from infire_jax.errors import InvalidRequest, Overloaded, Unavailable
from infire_serve.batch.rows import check_depth
from infire_serve.openai.errors import error_body

_REFUSALS = {429: Overloaded, 503: Unavailable}
_MOST_TOKENS = 2**63


def read_answer(status: int, data: bytes) -> tuple[int, dict[str, Any]]:
    """The status and the body to record. Raises `Unavailable` if the server did not take the row.

    A malformed answer becomes an error with the status 500, so the next run sends its row again.
    """
    try:
        body = _checked(status, data)
    except InvalidRequest as error:
        body = error_body(
            500, "server_error", f"the server's answer, of status {status}, is unusable: {error}"
        )
        status = status if status in _REFUSALS else 500
    if status in _REFUSALS:
        raise _REFUSALS[status](body["error"]["message"])
    return status, body


def _checked(status: int, data: bytes) -> dict[str, Any]:
    try:
        body = json.loads(data)
    except (ValueError, RecursionError):
        raise InvalidRequest("it is not JSON") from None
    check_depth(body)
    match body:
        case {
            "model": str(),
            "choices": list(),
            "usage": {"prompt_tokens": int(read), "completion_tokens": int(new)},
        } if status == 200 and 0 <= read < _MOST_TOKENS and 0 <= new < _MOST_TOKENS:
            if isinstance(body.get("system_fingerprint"), str | None):
                return dict(body)
        case {"error": {"message": str(), "code": str() | None}} if 400 <= status < 600:
            return dict(body)
    raise InvalidRequest("it is neither a completion nor an error")
