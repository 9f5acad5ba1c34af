"""The server's end of `infire batch --server`."""

import grpc

from infire_jax.rpc import batch_pb2, batch_pb2_grpc
from infire_serve.openai.api import OpenAiApi
from infire_serve.rpc.statuses import Context

BATCH_NAME = batch_pb2.DESCRIPTOR.services_by_name["Batch"].full_name


class _BatchService(batch_pb2_grpc.BatchServicer):
    def __init__(self, api: OpenAiApi) -> None:
        self._api = api

    async def Answer(self, request: batch_pb2.Row, context: Context) -> batch_pb2.Answered:
        status, body = await self._api.answer(request.url, request.body, request.request_id)
        return batch_pb2.Answered(status=status, body=body)


def add_batch_service(server: grpc.aio.Server, api: OpenAiApi) -> None:
    batch_pb2_grpc.add_BatchServicer_to_server(_BatchService(api), server)
