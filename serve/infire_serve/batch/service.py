"""The server's end of `infire batch --server`."""

from collections.abc import Sequence

import grpc

from infire_jax.rpc import batch_pb2, batch_pb2_grpc
from infire_serve.openai.api import OpenAiApi
from infire_serve.rpc.service import caller_of
from infire_serve.rpc.statuses import Context

BATCH_NAME = batch_pb2.DESCRIPTOR.services_by_name["Batch"].full_name


class _BatchService(batch_pb2_grpc.BatchServicer):
    def __init__(self, api: OpenAiApi, keys: Sequence[str]) -> None:
        self._api, self._keys = api, keys

    async def Answer(self, request: batch_pb2.Row, context: Context) -> batch_pb2.Answered:
        caller = caller_of(context, self._keys)
        status, body = await self._api.answer(request.url, request.body, request.request_id, caller)
        return batch_pb2.Answered(status=status, body=body)


def add_batch_service(server: grpc.aio.Server, api: OpenAiApi, keys: Sequence[str]) -> None:
    batch_pb2_grpc.add_BatchServicer_to_server(_BatchService(api, keys), server)
