"""Turns Python numbers, strings and lists of them into bytes, and back."""

import marshal
import pickle
import struct
from typing import Any, NoReturn

# This version writes no back-references, which makes it the quickest.
_MARSHAL_VERSION = 2
_FRAME_HEADER = struct.Struct("<xQ")
_STRING_HEADER_SIZE = 5


class _Output(list[bytes]):
    room: int

    def write(self, chunk: bytes) -> None:
        self.room -= len(chunk)
        # A pickler writes whole frames, except that it sends a long string's header ahead, before it copies the string.
        end = 0 if self else len(pickle.PROTO) + 1
        if chunk.startswith(pickle.FRAME, end):
            end += _FRAME_HEADER.size + _FRAME_HEADER.unpack_from(chunk, end)[0]
        if self.room < 0 or len(chunk) - end >= _STRING_HEADER_SIZE:
            raise pickle.PicklingError
        self.append(chunk)


class _BuiltinsOnly(pickle.Pickler):
    def reducer_override(self, value: object) -> NoReturn:
        raise pickle.PicklingError


def pack(value: Any) -> bytes:
    """Pack a value of which the caller has seen every part."""
    return marshal.dumps(value, _MARSHAL_VERSION)


def pack_unseen(numbers: object, most_bytes: int) -> bytes | None:
    """Pack lists that seem to hold numbers. Return None if they are too large, or hold a type that is not built in.

    Looking at every token of a text would cost more than copying it. But marshal cannot be stopped, reads the memory
    of any array that it meets, and never finishes a list that holds itself. A pickler can be made safe.
    """
    output = _Output()
    output.room = most_bytes
    try:
        _BuiltinsOnly(output, pickle.HIGHEST_PROTOCOL).dump(numbers)
    except (pickle.PicklingError, RecursionError):
        return None
    return b"".join(output)


def unpack(data: bytes) -> Any:
    """No bytes stand for a value that is not known, and give None."""
    return pickle.loads(data) if data.startswith(pickle.PROTO) else marshal.loads(data or pack(None))
