"""The gRPC server by itself, around a service of the test's own."""

import asyncio
import logging
import time

import grpc
import pytest

from infire_serve.options import ServerOptions
from infire_serve.rpc.server import GrpcServer

LEFT = "a call ended before its reply was sent"


async def flood(request, context):
    while True:
        await context.write(bytes(100_000))


async def break_down(request, context):
    raise KeyError("a bug")


def call_a_server(caller):
    async def serve():
        grpc_server = GrpcServer(ServerOptions(), is_worker=False)
        handlers = {each.__name__: grpc.unary_stream_rpc_method_handler(each) for each in (flood, break_down)}
        grpc_server.server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler("test", handlers)])
        port = await grpc_server.start([], "127.0.0.1", 0, None)
        try:
            with grpc.insecure_channel(f"127.0.0.1:{port}") as channel:
                await asyncio.to_thread(caller, lambda name: channel.unary_stream(f"/test/{name}")(b""))
        finally:
            await grpc_server.server.stop(5)

    asyncio.run(serve())


def test_a_caller_that_leaves_during_a_send_costs_a_line_and_no_traceback(caplog):
    caplog.set_level(logging.INFO, "infire_jax")

    def leave(call):
        for _ in range(500):  # until the failed send wins its race with the cancellation, as most do
            stream = call("flood")
            next(stream)
            time.sleep(0.02)  # for the window to fill, so that a send is waiting
            stream.cancel()
            if caplog.records:
                return

    call_a_server(leave)
    assert {(each.levelname, each.getMessage()) for each in caplog.records} == {("INFO", LEFT)}


def test_a_fault_in_a_handler_keeps_its_traceback(caplog):
    with pytest.raises(grpc.RpcError):
        call_a_server(lambda call: next(call("break_down")))
    assert [each.exc_info[0] for each in caplog.records] == [KeyError]
    caplog.clear()
