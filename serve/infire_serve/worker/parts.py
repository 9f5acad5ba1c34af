"""Splits messages into parts, since a large model's block exceeds what a server takes in one."""

from collections.abc import Iterable, Iterator

from google.protobuf.message import DecodeError

from infire_jax.errors import Unavailable
from infire_jax.rpc import wire
from infire_jax.rpc import worker_pb2 as pb

PART_BYTES = wire.MAX_REQUEST_BYTES // 2


def split(response: pb.PrefillResponse) -> list[pb.PrefillResponse]:
    if len(data := response.SerializeToString()) <= PART_BYTES:
        return [response]
    return [
        pb.PrefillResponse(part=pb.Part(data=data[start:stop], last=stop >= len(data)))
        for start in range(0, len(data), PART_BYTES)
        for stop in [start + PART_BYTES]
    ]


def joined(responses: Iterable[pb.PrefillResponse], most_bytes: int) -> Iterator[pb.PrefillResponse]:
    slices: list[bytes] = []
    size = 0
    for response in responses:
        if not response.HasField("part"):
            yield response
            continue
        slices.append(response.part.data)
        if (size := size + max(1, len(slices[-1]))) > most_bytes:
            raise Unavailable(f"it sent a message of more than {most_bytes} bytes")
        if response.part.last:
            try:
                whole = pb.PrefillResponse.FromString(b"".join(slices))
            except DecodeError:
                raise Unavailable("it sent a message that is damaged") from None
            slices, size = [], 0
            yield whole
