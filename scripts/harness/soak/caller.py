"""Sends a case to a server over gRPC or HTTP, and collects the tokens of its reply."""

import contextlib
import itertools
import json
import ssl
from collections.abc import AsyncGenerator, AsyncIterator
from typing import Any

import aiohttp
import grpc

from harness.soak.cases import Case, Tokens
from infire_jax.errors import InvalidRequest, Unavailable
from infire_jax.rpc import inference_pb2 as pb
from infire_jax.rpc import inference_pb2_grpc, links
from infire_jax.rpc.credentials import Credentials

CHANNELS = 4


class Caller:
    """`by_grpc` and `by_http` add each piece of a reply to `tokens`, and then yield."""

    def __init__(self, stubs: list[Any], http: aiohttp.ClientSession, credentials: Credentials) -> None:
        self._stubs, self.http, self._metadata = itertools.cycle(stubs), http, credentials.metadata

    async def vocab_size(self) -> int:
        info = await next(self._stubs).ModelInfo(pb.ModelInfoRequest(), metadata=self._metadata)
        return int(info.vocab_size)

    async def by_grpc(self, case: Case, stream: bool, tokens: Tokens) -> AsyncGenerator[None, None]:
        (ids,), stub = case.prompts, next(self._stubs)
        request = pb.GenerateRequest(token_ids=ids, sampling=case.sampling)  # type: ignore[arg-type]
        call = (stub.Stream if stream else stub.Generate)(request, metadata=self._metadata)
        try:
            while True:
                response = await (call.read() if stream else call)
                for output in response.outputs:
                    tokens[output.index] += output.token_ids
                yield
                if response.HasField("usage"):
                    return
        except grpc.aio.AioRpcError as error:
            refused = error.code() == grpc.StatusCode.INVALID_ARGUMENT
            raise (InvalidRequest if refused else Unavailable)(
                f"{error.code().name}: {error.details()}"
            ) from None
        finally:
            call.cancel()

    async def by_http(self, case: Case, stream: bool, tokens: Tokens) -> AsyncGenerator[None, None]:
        prompt = case.prompts if len(case.prompts) > 1 else case.prompts[0]
        body = {"prompt": prompt, **case.sampling, "stream": stream, "return_token_ids": True}
        async with self.http.post("/v1/completions", json=body) as response:
            if response.status != 200:
                kind = InvalidRequest if response.status == 400 else Unavailable
                raise kind(f"{response.status}: {await response.text()}")
            if not stream:
                _collect(await response.json(), tokens)
                yield
            async for line in response.content:
                if line.startswith(b"data: {"):
                    _collect(json.loads(line[6:]), tokens)
                    yield


def _collect(body: dict[str, Any], tokens: Tokens) -> None:
    if "error" in body:
        raise Unavailable(str(body["error"]))
    for choice in body["choices"]:
        tokens[choice["index"]] += choice["token_ids"]


@contextlib.asynccontextmanager
async def caller_of(
    address: str, url: str, credentials: Credentials, ca: str | None
) -> AsyncIterator[Caller]:
    async with contextlib.AsyncExitStack() as stack:
        channels = [links.async_client_channel(address, credentials) for _ in range(CHANNELS)]
        stubs = [inference_pb2_grpc.InferenceStub(await stack.enter_async_context(each)) for each in channels]
        connector = aiohttp.TCPConnector(limit=0, ssl=ssl.create_default_context(cafile=ca))
        headers, patient = dict(credentials.metadata), aiohttp.ClientTimeout()
        async with aiohttp.ClientSession(url, connector=connector, headers=headers, timeout=patient) as http:
            yield Caller(stubs, http, credentials)
