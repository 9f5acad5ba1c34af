"""Converts the front end's types to and from the `infire.v1` messages."""

import dataclasses
from collections.abc import Iterable
from typing import Any

from infire_jax.contracts.engine import EngineInfo, FinishReason
from infire_jax.errors import InvalidRequest
from infire_jax.frontend.params import SamplingParams, given
from infire_jax.frontend.prompts import Chat, Prompt, read_prompt
from infire_jax.frontend.results import Ending, Output, Result, ToolCall, Usage
from infire_jax.rpc import inference_pb2 as pb
from infire_jax.rpc.chat_wire import pack_chat, unpack_chat

MAX_REQUEST_BYTES = 8 * 2**20
SESSION_KEY = "x-session-affinity"  # in a call's metadata
PARAM_KEY = "x-infire-param"  # in the trailing metadata of a refusal: the field at fault
CODE_KEY = "x-infire-code"  # likewise, only for a request that is too long
TOO_LONG = "context_length_exceeded"

REASONS: dict[pb.FinishReason.ValueType, FinishReason | None] = {
    pb.FINISH_REASON_UNSPECIFIED: None,
    pb.FINISH_REASON_STOP: "stop",
    pb.FINISH_REASON_LENGTH: "length",
}
REASON_CODES = {reason: code for code, reason in REASONS.items()}
_ENDINGS: dict[pb.FinishReason.ValueType, Ending | None] = {
    **REASONS,
    pb.FINISH_REASON_TOOL_CALLS: "tool_calls",
}
_ENDING_CODES = {ending: code for code, ending in _ENDINGS.items()}


def pack_request(prompt: Prompt, params: SamplingParams) -> pb.GenerateRequest:
    sampling = pb.SamplingParams(**given(params))
    if isinstance(prompt, Chat):
        return pb.GenerateRequest(chat=pack_chat(prompt), sampling=sampling)
    if isinstance(prompt, str):
        return pb.GenerateRequest(prompt=prompt, sampling=sampling)
    if not prompt:  # no ids would read as no prompt at all
        return pb.GenerateRequest(prompt="", sampling=sampling)
    return pb.GenerateRequest(token_ids=prompt, sampling=sampling)


def unpack_prompt(request: pb.GenerateRequest | pb.TokenizeRequest) -> Prompt:
    kinds = [name for name in ("prompt", "token_ids", "chat") if name in request.DESCRIPTOR.fields_by_name]
    present = {name: value for name, value in _set_fields(request).items() if name in kinds}
    if len(present) != 1:
        problem = f"the request has {' and '.join(present)}" if present else "the prompt is empty"
        raise InvalidRequest(f"{problem}; set exactly one of {', '.join(kinds)}", "prompt")
    if "chat" in present:
        return unpack_chat(request.chat)
    return read_prompt(*present.values())


def unpack_params(sampling: pb.SamplingParams) -> SamplingParams:
    return SamplingParams(**_set_fields(sampling))


def pack_result(result: Result, request_id: str) -> pb.GenerateResponse:
    outputs = [
        pb.Output(
            index=output.index,
            text=output.text,
            reasoning=output.reasoning,
            token_ids=output.token_ids,
            finish_reason=_ENDING_CODES[output.finish_reason],
            logprobs=output.logprobs,
            top_logprobs=_pack_top(output.top_logprobs or ()),
            tool_calls=[pb.ToolCall(**vars(call)) for call in output.tool_calls],
        )
        for output in result.outputs
    ]
    return pb.GenerateResponse(
        outputs=outputs,
        usage=pb.Usage(**dataclasses.asdict(result.usage)) if result.usage else None,
        seed=result.seed,
        request_id=request_id,
        system_fingerprint=result.system_fingerprint,
        prompt_token_ids=result.prompt_token_ids,
        prompt_logprobs=[logprob for logprob in result.prompt_logprobs or () if logprob is not None],
        prompt_top_logprobs=_pack_top(result.prompt_top_logprobs or ()),
    )


def unpack_result(response: pb.GenerateResponse, asked: pb.SamplingParams) -> Result:
    """A message as a `Result`. Only the request tells an empty list from one that was not asked for."""
    outputs = [
        Output(
            index=output.index,
            text=output.text,
            reasoning=output.reasoning,
            token_ids=list(output.token_ids),
            finish_reason=_ENDINGS[output.finish_reason],
            logprobs=list(output.logprobs) if asked.HasField("logprobs") else None,
            top_logprobs=_unpack_top(output.top_logprobs) if asked.logprobs else None,
            tool_calls=[
                ToolCall(index=call.index, id=call.id, name=call.name, arguments=call.arguments)
                for call in output.tool_calls
            ],
        )
        for output in response.outputs
    ]
    usage = Usage(
        prompt_tokens=response.usage.prompt_tokens,
        completion_tokens=response.usage.completion_tokens,
        cached_tokens=response.usage.cached_tokens,
        reasoning_tokens=response.usage.reasoning_tokens,
    )
    scored = bool(response.prompt_token_ids) and asked.HasField("prompt_logprobs")
    ranked = scored and asked.prompt_logprobs > 0
    return Result(
        outputs=outputs,
        seed=response.seed,
        system_fingerprint=response.system_fingerprint,
        usage=usage if response.HasField("usage") else None,
        prompt_token_ids=list(response.prompt_token_ids) or None,
        prompt_logprobs=[None, *response.prompt_logprobs] if scored else None,
        prompt_top_logprobs=[None, *_unpack_top(response.prompt_top_logprobs)] if ranked else None,
    )


def pack_info(info: EngineInfo, has_chat_template: bool, system_fingerprint: str) -> pb.ModelInfoResponse:
    return pb.ModelInfoResponse(
        model=info.model,
        architecture=info.architecture,
        vocab_size=info.vocab_size,
        max_model_len=info.max_model_len,
        has_chat_template=has_chat_template,
        weights=info.weights,
        kernels=info.kernels,
        lora=info.lora,
        system_fingerprint=system_fingerprint,
        **dataclasses.asdict(info.memory),
    )


def _set_fields(message: pb.GenerateRequest | pb.TokenizeRequest | pb.SamplingParams) -> dict[str, Any]:
    return {field.name: value for field, value in message.ListFields()}


def _pack_top(positions: Iterable[dict[int, float] | None]) -> list[pb.TopLogprobs]:
    return [pb.TopLogprobs(token_ids=top, logprobs=top.values()) for top in positions if top is not None]


def _unpack_top(positions: Iterable[pb.TopLogprobs]) -> list[dict[int, float]]:
    return [dict(zip(top.token_ids, top.logprobs, strict=True)) for top in positions]
