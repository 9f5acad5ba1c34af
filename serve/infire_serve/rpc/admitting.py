"""Serves gRPC methods whose calls are admitted before their message is read."""

from collections.abc import Awaitable, Callable, Sequence
from typing import Any

import grpc
from google.protobuf.message import DecodeError, Message

from infire_jax.errors import InvalidRequest
from infire_jax.rpc.credentials import KEY_HEADER
from infire_serve.operations.access import identify
from infire_serve.operations.admission import Admission, Ticket
from infire_serve.rpc.statuses import Context, statuses


def header(context: Context, name: str) -> str:
    return next((str(value) for key, value in context.invocation_metadata() or () if key == name), "")


def admitted(
    admission: Admission,
    keys: Sequence[str],
    method: Callable[[Any, Context, Ticket], Awaitable[Any]],
    kind: type[Message],
    streams: bool = False,
) -> Any:
    """The handler of a method that takes one message of a `kind`.

    On the wire that is a stream of one message. Declared so, it is not read by gRPC, uncounted and untimed.
    """

    async def handle(_: object, context: Context) -> Any:
        async with statuses(context):
            with admission.admit(identify(header(context, KEY_HEADER), keys)) as ticket:
                return await method(await _read(context, ticket, kind), context, ticket)

    handler = grpc.stream_stream_rpc_method_handler if streams else grpc.stream_unary_rpc_method_handler
    return handler(handle, response_serializer=lambda message: message.SerializeToString())


async def _read(context: Context, ticket: Ticket, kind: type[Message]) -> Message:
    async with ticket.uploading():
        data = await context.read()
    if not isinstance(data, bytes):
        raise InvalidRequest("the call has no message")
    ticket.grow(len(data))
    try:
        return kind.FromString(data)
    except DecodeError:
        raise InvalidRequest(f"the message is no {kind.DESCRIPTOR.full_name}") from None
