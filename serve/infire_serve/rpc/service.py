"""The RPCs of `infire.v1.Inference`: a thin layer over one `TextEngine`."""

import functools
from collections.abc import Callable, Sequence

import grpc

from infire_jax.frontend.text_engine import TextEngine
from infire_jax.frontend.validator import Job
from infire_jax.rpc import inference_pb2 as pb
from infire_jax.rpc import wire
from infire_serve import reply_size
from infire_serve.async_results import Results
from infire_serve.operations.admission import Admission, Ticket
from infire_serve.rpc.admitting import admitted, header, send
from infire_serve.rpc.statuses import Context, statuses

SERVICE_NAME = pb.DESCRIPTOR.services_by_name["Inference"].full_name


def model_info(text_engine: TextEngine) -> pb.ModelInfoResponse:
    template = text_engine.validator.tokenizer.chat_template
    return wire.pack_info(text_engine.engine.info, template.source is not None, text_engine.fingerprint)


class InferenceService:
    """Serves `Inference`. gRPC cancels the task of a cancelled or expired call, which ends the generation.

    Args:
        ready: Gives the engine, or raises `Unavailable`.
    """

    def __init__(self, ready: Callable[[], TextEngine], admission: Admission, keys: Sequence[str]) -> None:
        self._ready = ready
        admit = functools.partial(admitted, admission, keys)
        methods = {
            "Generate": admit(self._generate, pb.GenerateRequest),
            "Stream": admit(self._stream, pb.GenerateRequest),
            "Tokenize": admit(self._tokenize, pb.TokenizeRequest),
            "ModelInfo": grpc.unary_unary_rpc_method_handler(self._model_info),
        }
        self.handler = grpc.method_handlers_generic_handler(SERVICE_NAME, methods)

    async def _generate(self, request: pb.GenerateRequest, context: Context, ticket: Ticket) -> None:
        job = await self._job(request, context, ticket, stream=False)
        with Results(ticket, self._ready(), [job], stream=False) as results:
            ((_, result),) = await anext(results)
        pack = functools.partial(wire.pack_result, result, job.request.request_id)
        await send(context, ticket, await ticket.write(pack, reply_size.items_in([result])))

    async def _stream(self, request: pb.GenerateRequest, context: Context, ticket: Ticket) -> None:
        job = await self._job(request, context, ticket, stream=True)
        with Results(ticket, self._ready(), [job], stream=True) as results:
            async for deltas in results:
                packed = (wire.pack_result(delta, job.request.request_id) for _, delta in deltas)
                await send(context, ticket, *packed)

    async def _tokenize(self, request: pb.TokenizeRequest, context: Context, ticket: Ticket) -> None:
        validator = self._ready().validator
        special = request.add_special_tokens if request.HasField("add_special_tokens") else None
        reply = await ticket.run(
            lambda: pb.TokenizeResponse(token_ids=validator.tokenize(wire.unpack_prompt(request), special))
        )
        await send(context, ticket, reply)

    async def _model_info(self, request: bytes, context: Context) -> bytes:
        async with statuses(context):
            return model_info(self._ready()).SerializeToString()

    async def _job(self, request: pb.GenerateRequest, context: Context, ticket: Ticket, stream: bool) -> Job:
        session, validator = header(context, wire.SESSION_KEY), self._ready().validator

        def validate() -> Job:
            prompt, params = wire.unpack_prompt(request), wire.unpack_params(request.sampling)
            job = validator.validate(prompt, params, request.request_id, session, ticket.caller)
            fixed = params.max_tokens is not None
            return reply_size.fitted([job], stream=stream, echo=False, fixed_length=fixed)[0]

        return await ticket.run(validate)
