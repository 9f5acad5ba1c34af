"""`Client`: a model behind `infire serve` or `infire route`. Importing it needs no JAX."""

from collections.abc import Callable, Generator
from typing import Any

import grpc

from infire_jax.errors import CheckpointError, InfireError, InvalidRequest, Overloaded, Unavailable
from infire_jax.frontend import values
from infire_jax.frontend.blocking import BlockingApi, Running
from infire_jax.frontend.params import SamplingParams
from infire_jax.frontend.prompts import Prompt
from infire_jax.frontend.results import Result
from infire_jax.rpc import inference_pb2 as pb
from infire_jax.rpc import inference_pb2_grpc, links, wire


class Client(BlockingApi[pb.GenerateRequest]):
    """Has the `generate`, `chat` and `stream` of `LLM`, with the same results and errors.

    It connects on first use, and a call raises `Unavailable` when the server cannot be reached.

    Args:
        address: The server's gRPC port, as "HOST:PORT".
        session: Sent as `x-session-affinity`. A router keeps one session's requests on the same workers.
    """

    _max_in_flight = 256

    def __init__(self, address: str, *, session: str = "") -> None:
        self._address = links.check_address(address)
        if not values.label("the session", session).isascii() or session != session.strip():
            values.refuse("the session", "ASCII, with no space at either end", session)
        self._metadata = ((wire.SESSION_KEY, session),) if session else ()
        self._closed = False
        self._channel = grpc.insecure_channel(address, links.CLIENT_OPTIONS)
        self._stub = inference_pb2_grpc.InferenceStub(self._channel)

    def close(self) -> None:
        """Drop the connection. Open and later requests raise `Unavailable`."""
        self._closed = True
        self._channel.close()

    def _prepare(self, prompt: Prompt, params: SamplingParams) -> pb.GenerateRequest:
        request = wire.pack_request(prompt, params)
        if (size := request.ByteSize()) > wire.MAX_REQUEST_BYTES:
            raise InvalidRequest(
                f"the prompt is too long: the request has {size} bytes; the limit is {wire.MAX_REQUEST_BYTES}"
            )
        return request

    def _start(self, prepared: pb.GenerateRequest, deliver: Callable[[Result | Exception], None]) -> Running:
        def on_done(call: Any) -> None:
            if call.cancelled():
                return
            try:
                deliver(wire.unpack_result(call.result(), prepared.sampling))
            except Exception as error:  # gRPC would only log it, and the caller would wait forever
                deliver(self._translate(error) if isinstance(error, grpc.RpcError) else error)

        self._check_open()
        call = self._stub.Generate.future(prepared, metadata=self._metadata)
        call.add_done_callback(on_done)
        return call

    def _stream(self, prepared: pb.GenerateRequest) -> Generator[Result, None, None]:
        self._check_open()
        call = self._stub.Stream(prepared, metadata=self._metadata)
        try:
            for response in call:
                yield wire.unpack_result(response, prepared.sampling)
        except grpc.RpcError as error:
            raise self._translate(error) from None
        finally:
            call.cancel()

    def _check_open(self) -> None:
        if self._closed:
            raise Unavailable("this client is closed")

    def _translate(self, error: grpc.RpcError) -> InfireError:
        code, details = error.code(), error.details()
        if code == grpc.StatusCode.INVALID_ARGUMENT:
            return InvalidRequest(details)
        if code == grpc.StatusCode.DATA_LOSS:
            return CheckpointError(details)
        if code in (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.CANCELLED):
            return Unavailable(f"the server at {self._address} is unavailable: {details}")
        if code == grpc.StatusCode.RESOURCE_EXHAUSTED:
            return Overloaded(f"the server at {self._address} is overloaded: {details}")
        if code == grpc.StatusCode.UNIMPLEMENTED:
            return Unavailable(f"the server at {self._address} does not offer infire.v1.Inference")
        return InfireError(f"the server at {self._address} answered {code.name}: {details}")
