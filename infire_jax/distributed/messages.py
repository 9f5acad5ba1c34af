"""Messages between hosts: JSON, followed by the bytes of its arrays. Reading one runs no code."""

import dataclasses
import json
import struct
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

Kind = TypeVar("Kind", bound=type)

_LENGTH = struct.Struct("<Q")
_kinds: dict[str, type] = {}


def sendable(kind: Kind) -> Kind:
    """Allow a dataclass in messages."""
    _kinds[kind.__name__] = kind
    return kind


def pack(message: Any) -> bytes:
    """A message as bytes. Tuples arrive as lists."""
    arrays: list[bytes] = []

    def describe(value: Any) -> Any:
        if isinstance(value, np.ndarray):
            arrays.append(value.tobytes())
            return {"@array": [value.dtype.str, value.shape, value.nbytes]}
        fields = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
        return {"@kind": type(value).__name__, **fields}

    text = json.dumps(message, default=describe).encode()
    return b"".join([_LENGTH.pack(len(text)), text, *arrays])


def unpack(read: Callable[[int], bytes]) -> Any:
    """Read one message. `read` returns exactly as many bytes as it is asked for."""

    def build(value: dict[str, Any]) -> Any:
        if "@array" in value:
            dtype, shape, size = value["@array"]
            return np.frombuffer(read(size), dtype).reshape(shape)
        return _kinds[value.pop("@kind")](**value) if "@kind" in value else value

    return json.loads(read(*_LENGTH.unpack(read(_LENGTH.size))), object_hook=build)
