"""Checks of single values from a caller. Each returns a plain Python value, or raises `InvalidRequest`."""

import contextlib
import numbers
import reprlib
from collections.abc import Iterator, Sequence
from typing import Any, NoReturn

from infire_jax.errors import InvalidRequest

INT32_MAX = 2**31 - 1
MAX_LABEL_LENGTH = 128


@contextlib.contextmanager
def blaming(param: str) -> Iterator[None]:
    """Gives a refusal the field at fault, unless it has one."""
    try:
        yield
    except InvalidRequest as error:
        error.param = error.param or param
        raise


def refuse(name: str, wanted: str, value: Any) -> NoReturn:
    too_long_to_print = isinstance(value, int) and value.bit_length() > 256
    shown = "a number of that size" if too_long_to_print else reprlib.repr(value)
    raise InvalidRequest(f"{name} must be {wanted}, not {shown}")


def whole_number(name: str, value: Any, least: int, most: int = INT32_MAX) -> int:
    if not is_whole_number(value) or not least <= int(value) <= most:
        refuse(name, f"a whole number from {least} to {most}", value)
    return int(value)


def is_whole_number(value: Any) -> bool:
    return isinstance(value, numbers.Integral) and not isinstance(value, bool)


def number(name: str, value: Any, least: float, most: float) -> float:
    value = plain(value)
    real = isinstance(value, int | float) and not isinstance(value, bool)
    if not real or not least <= value <= most:  # NaN fails every comparison
        refuse(name, f"a number from {least:g} to {most:g}", value)
    return float(value)


def flag(name: str, value: Any) -> bool:
    if not isinstance(plain(value), bool):
        refuse(name, "True or False", value)
    return bool(value)


def token_id(name: str, value: Any) -> int:
    value = value if type(value) is int else plain(value)
    if not is_whole_number(value) or not 0 <= value <= INT32_MAX:
        refuse(f"each token id in {name}", "a whole number within the vocabulary", value)
    return int(value)


def text(name: str, value: Any, most: int = INT32_MAX) -> str:
    if not isinstance(value, str):
        refuse(name, "a string", value)
    at_most(name, len(value), most, "characters")
    try:
        return value.encode().decode()  # also turns a subclass into a plain string
    except UnicodeEncodeError as error:
        raise InvalidRequest(
            f"{name} is not valid Unicode: character {error.start} is the lone surrogate "
            f"U+{ord(value[error.start]):04X}"
        ) from None


def label(name: str, value: Any) -> str:
    """A name that a caller chooses, and that may end in a log."""
    if not isinstance(value, str) or len(value) > MAX_LABEL_LENGTH or not value.isprintable():
        refuse(name, f"at most {MAX_LABEL_LENGTH} printable characters", value)
    return value


def plain(value: Any) -> Any:
    """An array or scalar of NumPy, JAX or torch as lists and numbers, without importing any of them."""
    return value.tolist() if hasattr(value, "tolist") else value


def is_list(value: Any) -> bool:
    return isinstance(value, Sequence) and not isinstance(value, str | bytes | bytearray)


def at_most(name: str, count: int, limit: int, unit: str) -> None:
    if count > limit:
        raise InvalidRequest(f"{name} has {count} {unit}; the limit is {limit}")
