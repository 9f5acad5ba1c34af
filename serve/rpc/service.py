"""The RPCs of `infire.v1.Inference`: a skin over one `TextEngine`."""

import asyncio
import contextlib
from collections.abc import AsyncIterator
from typing import Any, TypeAlias

import grpc

from infire_jax.errors import CheckpointError, InvalidRequest, Unavailable
from infire_jax.frontend.text_engine import TextEngine
from infire_jax.frontend.validator import Job
from infire_jax.rpc import inference_pb2 as pb
from infire_jax.rpc import inference_pb2_grpc, wire
from serve import async_results

Context: TypeAlias = "grpc.aio.ServicerContext[Any, Any]"


class InferenceService(inference_pb2_grpc.InferenceServicer):
    """gRPC cancels a handler's task when its call is cancelled or expires, which ends the generation."""

    def __init__(self) -> None:
        self.text_engine: TextEngine | None = None  # until the model is ready

    async def Generate(self, request: pb.GenerateRequest, context: Context) -> pb.GenerateResponse:
        async with _statuses(context):
            job = await asyncio.to_thread(self._validate, request)
            result = await async_results.complete(self._ready(), job)
            return await asyncio.to_thread(wire.pack_result, result, job.request.request_id)

    async def Stream(self, request: pb.GenerateRequest, context: Context) -> None:  # type: ignore[override]
        # Written, not yielded: a generator that is cancelled between two yields is cleaned up only
        # whenever it is collected.
        async with _statuses(context):
            job = await asyncio.to_thread(self._validate, request)
            async with contextlib.aclosing(async_results.stream(self._ready(), job)) as deltas:
                async for delta in deltas:
                    await context.write(wire.pack_result(delta, job.request.request_id))

    async def Tokenize(self, request: pb.TokenizeRequest, context: Context) -> pb.TokenizeResponse:
        async with _statuses(context):
            ids = await asyncio.to_thread(self._ready().validator.tokenize, wire.unpack_prompt(request))
            return pb.TokenizeResponse(token_ids=ids)

    async def ModelInfo(self, request: pb.ModelInfoRequest, context: Context) -> pb.ModelInfoResponse:
        async with _statuses(context):
            text_engine = self._ready()
            info = text_engine.engine.info
            return pb.ModelInfoResponse(
                model=info.model,
                architecture=info.architecture,
                vocab_size=info.vocab_size,
                max_model_len=info.max_model_len,
                has_chat_template=text_engine.validator.tokenizer.chat_template.source is not None,
                weights=info.weights,
                kernels=info.kernels,
                weight_bytes=info.memory.weight_bytes,
                dense_weight_bytes=info.memory.dense_weight_bytes,
                kv_cache_bytes=info.memory.kv_cache_bytes,
                kv_cache_tokens=info.memory.kv_cache_tokens,
            )

    def _ready(self) -> TextEngine:
        if self.text_engine is None:
            raise Unavailable("the model is still loading")
        return self.text_engine

    def _validate(self, request: pb.GenerateRequest) -> Job:
        prompt, params = wire.unpack_prompt(request), wire.unpack_params(request.sampling)
        return self._ready().validator.validate(prompt, params, request.request_id)


@contextlib.asynccontextmanager
async def _statuses(context: Context) -> AsyncIterator[None]:
    try:
        yield
    except InvalidRequest as error:
        await context.abort(grpc.StatusCode.INVALID_ARGUMENT, _brief(error))
    except Unavailable as error:
        await context.abort(grpc.StatusCode.UNAVAILABLE, _brief(error))
    except CheckpointError as error:  # damage that shows only once the model runs
        await context.abort(grpc.StatusCode.DATA_LOSS, _brief(error))


def _brief(error: Exception) -> str:
    """Clients drop a status of more than 8 KiB, where a character can take 12 bytes."""
    return str(error)[:600]
