"""The RPCs of `infire.v1.Inference`: a thin layer over one `TextEngine`."""

import asyncio
import contextlib
from collections.abc import Sequence

from infire_jax.errors import Unavailable
from infire_jax.frontend.text_engine import TextEngine
from infire_jax.frontend.validator import Job
from infire_jax.rpc import inference_pb2 as pb
from infire_jax.rpc import inference_pb2_grpc, wire
from infire_jax.rpc.credentials import KEY_HEADER
from infire_serve import async_results
from infire_serve.operations.access import identify
from infire_serve.rpc.statuses import Context, statuses


def model_info(text_engine: TextEngine) -> pb.ModelInfoResponse:
    template = text_engine.validator.tokenizer.chat_template
    return wire.pack_info(text_engine.engine.info, template.source is not None, text_engine.fingerprint)


class InferenceService(inference_pb2_grpc.InferenceServicer):
    """Serves `Inference`. gRPC cancels the task of a cancelled or expired call, which ends the generation."""

    def __init__(self, keys: Sequence[str] = ()) -> None:
        self._keys = keys
        self.text_engine: TextEngine | None = None  # until the model is ready

    async def Generate(self, request: pb.GenerateRequest, context: Context) -> pb.GenerateResponse:
        async with statuses(context):
            job = await self._job(request, context)
            result = await async_results.complete(self._ready(), job)
            return await asyncio.to_thread(wire.pack_result, result, job.request.request_id)

    async def Stream(self, request: pb.GenerateRequest, context: Context) -> None:  # type: ignore[override]
        # Written, not yielded: a generator that is cancelled between two yields is cleaned up only
        # whenever it is collected.
        async with statuses(context):
            job = await self._job(request, context)
            async with contextlib.aclosing(async_results.stream(self._ready(), job)) as deltas:
                async for delta in deltas:
                    await context.write(wire.pack_result(delta, job.request.request_id))

    async def Tokenize(self, request: pb.TokenizeRequest, context: Context) -> pb.TokenizeResponse:
        async with statuses(context):
            validator = self._ready().validator
            special = request.add_special_tokens if request.HasField("add_special_tokens") else None
            ids = await asyncio.to_thread(lambda: validator.tokenize(wire.unpack_prompt(request), special))
            return pb.TokenizeResponse(token_ids=ids)

    async def ModelInfo(self, request: pb.ModelInfoRequest, context: Context) -> pb.ModelInfoResponse:
        async with statuses(context):
            return model_info(self._ready())

    def _ready(self) -> TextEngine:
        if self.text_engine is None:
            raise Unavailable("the model is still loading")
        return self.text_engine

    async def _job(self, request: pb.GenerateRequest, context: Context) -> Job:
        session, caller = _header(context, wire.SESSION_KEY), caller_of(context, self._keys)
        return await asyncio.to_thread(self._validate, request, session, caller)

    def _validate(self, request: pb.GenerateRequest, session: str, caller: str) -> Job:
        prompt, params = wire.unpack_prompt(request), wire.unpack_params(request.sampling)
        return self._ready().validator.validate(prompt, params, request.request_id, session, caller)


def _header(context: Context, name: str) -> str:
    return next((str(value) for key, value in context.invocation_metadata() or () if key == name), "")


def caller_of(context: Context, keys: Sequence[str]) -> str:
    return identify(_header(context, KEY_HEADER), keys)
