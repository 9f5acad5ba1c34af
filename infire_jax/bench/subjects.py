"""A model here or behind a server, with what a benchmark needs to know of it."""

import dataclasses
from typing import Any

import grpc

from infire_jax.client import Client, translate
from infire_jax.llm import LLM
from infire_jax.rpc import inference_pb2 as pb


@dataclasses.dataclass(frozen=True)
class About:
    model: str
    weights: str
    kernels: str
    max_model_len: int
    weight_bytes: int


class Local(LLM):
    def about(self) -> About:
        info = self._engine.info
        return About(info.model, info.weights, info.kernels, info.max_model_len, info.memory.weight_bytes)

    def encode(self, text: str) -> list[int]:
        return list(self._text_engine.validator.tokenize(text))


class Remote(Client):
    def about(self) -> About:
        info = self._call(self._stub.ModelInfo, pb.ModelInfoRequest())
        return About(info.model, info.weights, info.kernels, info.max_model_len, info.weight_bytes)

    def encode(self, text: str) -> list[int]:
        return list(self._call(self._stub.Tokenize, pb.TokenizeRequest(prompt=text)).token_ids)

    def _call(self, rpc: Any, request: Any) -> Any:
        try:
            return rpc(request, metadata=self._metadata)
        except grpc.RpcError as error:
            raise translate(error, self._address) from None
