"""Serves gRPC methods whose calls are admitted before their message is read."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from typing import Any, TypeAlias

import grpc
from google.protobuf.message import DecodeError, Message

from infire_jax.errors import InvalidRequest, Overloaded
from infire_jax.rpc.credentials import KEY_HEADER
from infire_serve.operations.access import identify
from infire_serve.operations.admission import Admission, Ticket
from infire_serve.rpc.statuses import Context, statuses

SLOWEST_BYTES_A_SECOND = 2**16

Method: TypeAlias = Callable[[Any, Context, Ticket], Awaitable[None]]


def header(context: Context, name: str) -> str:
    return next((str(value) for key, value in context.invocation_metadata() or () if key == name), "")


def admitted(admission: Admission, keys: Sequence[str], method: Method, kind: type[Message]) -> Any:
    """The handler of a method that takes one message of a `kind`, and answers through `send`.

    On the wire any call is a stream both ways. Declared so, its request and its reply are not left to gRPC,
    which would neither count nor time them.
    """

    async def handle(_: object, context: Context) -> None:
        async with statuses(context):
            with admission.admit(identify(header(context, KEY_HEADER), keys)) as ticket:
                await method(await _read(context, ticket, kind), context, ticket)

    return grpc.stream_stream_rpc_method_handler(handle)


async def send(context: Context, ticket: Ticket, *messages: Message) -> None:
    """Write messages. gRPC does not tell how far one has got, so a large one gets more time."""
    pieces = [message.SerializeToString() for message in messages]
    seconds = ticket.idle_seconds + sum(map(len, pieces)) // SLOWEST_BYTES_A_SECOND
    try:
        async with asyncio.timeout(seconds):
            for piece in pieces:
                await context.write(piece)
    except TimeoutError:
        raise Overloaded(f"the reply's reader fell {seconds:g} s behind") from None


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
