"""The socket between a front end and its engine: frames of MessagePack, each a list of messages."""

from collections.abc import Sequence
from typing import Any, Generic, TypeVar

import msgspec

from headrace.engine.messages import Abort, DropAdapter, Inspect, Outputs, State, Submit, Vocabulary
from headrace.engine.scheduler import Capacity
from headrace.models.adapters import Adapter
from headrace.options import Options
from headrace.placement import Placement

M = TypeVar("M")


class Start(msgspec.Struct, tag=True):
    options: Options
    folder: str
    placement: Placement


class Quiet(msgspec.Struct, tag=True):
    """The front end has loaded its own part, so the machine can be timed."""


class Ready(msgspec.Struct, tag=True):
    capacity: Capacity
    facts: dict[str, Any]  # what the back end chose, for /server_info


class Dismissed(msgspec.Struct, tag=True):
    """A following rank's last word: rank 0 has stopped in good order."""


class Failed(msgspec.Struct, tag=True):
    message: str
    is_input_error: bool


ToEngine = Start | Quiet | Vocabulary | Submit | Abort | Inspect | Adapter | DropAdapter
FromEngine = Ready | Dismissed | Failed | Outputs | State


def frame(messages: Sequence[msgspec.Struct]) -> bytes:
    payload = msgspec.msgpack.encode(messages)
    return len(payload).to_bytes(8) + payload


class Reader(Generic[M]):
    def __init__(self, decoder: msgspec.msgpack.Decoder[list[M]]) -> None:
        self._decoder = decoder
        self._buffer = bytearray()

    def feed(self, data: bytes) -> list[M]:
        """The messages that these bytes complete."""
        buffer, messages = self._buffer, []
        buffer += data
        while len(buffer) >= 8 and len(buffer) >= (end := 8 + int.from_bytes(buffer[:8])):
            messages += self._decoder.decode(buffer[8:end])
            del buffer[:end]
        return messages
