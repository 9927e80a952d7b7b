"""The keys and the list of tensors at the start of a GGUF file.

The gguf package's own reader makes an array of every token, and takes seconds over a vocabulary in each process.
"""

import math
import mmap
import re
import struct
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType

from headrace.checkpoint.tensors import Region
from headrace.errors import InputError

SPLIT_NAME = re.compile(r"(.*)-(\d{5})-of-(\d{5})\.gguf")
_NUMBERS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
_STRING, _ARRAY = 8, 9


class Tensor(NamedTuple):
    name: str
    shape: tuple[int, ...]  # the outermost axis first
    kind: GGMLQuantizationType
    rows: Region  # of bytes

    def __str__(self) -> str:
        return f"{self.name} in {self.rows.file}"


@dataclass(frozen=True)
class Header:
    file: Path
    keys: dict[str, Any]
    tensors: dict[str, Tensor]  # of all the parts of a split model


def sibling_names(name: str) -> list[str]:
    """Every part of the model that this file belongs to."""
    if not (split := SPLIT_NAME.fullmatch(name)):
        return [name]
    return [f"{split[1]}-{part + 1:05}-of-{split[3]}.gguf" for part in range(int(split[3]))] or [name]


def read_header(file: Path) -> Header:
    first, *others = parts = [_read_part(file.with_name(name)) for name in sibling_names(file.name)]
    if (count := first.keys.get("split.count") or 1) != len(parts):
        raise InputError(f"{file} is one of {count} parts, whose names must end as in -00001-of-{count:05}.gguf.")
    for other in others:
        first.tensors.update(other.tensors)
    return first


def _read_part(file: Path) -> Header:
    try:
        with file.open("rb") as stream, mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ) as data:
            return _Parser(file, data).header()
    except OSError as error:
        raise InputError(f"{file} cannot be read ({error.strerror}).") from None
    except InputError:
        raise
    except (struct.error, ValueError, LookupError, ArithmeticError, TypeError, RecursionError):
        raise InputError(f"{file} is damaged or cut short, before its tensors. Download it again.") from None


@dataclass
class _Parser:
    file: Path
    data: mmap.mmap
    place: int = 0

    def header(self) -> Header:
        magic, version, tensor_count, key_count = self._take("4sIQQ")
        if magic != b"GGUF" or version not in (2, 3):
            raise InputError(f"{self.file} is not a little-endian GGUF file of version 2 or 3.")
        keys = {self._string(): self._value(*self._take("I")) for _ in range(key_count)}
        listed: list[tuple[Any, ...]] = [
            (self._string(), self._take(f"{self._take('I')[0]}Q")[::-1], *self._take("IQ")) for _ in range(tensor_count)
        ]
        start = self.place + -self.place % keys.get("general.alignment", 32)
        tensors = {name: self._tensor(name, shape, kind, start + offset) for name, shape, kind, offset in listed}
        return Header(self.file, keys, tensors)

    def _tensor(self, name: str, shape: tuple[int, ...], number: int, offset: int) -> Tensor:
        if number not in GGML_QUANT_SIZES:
            raise InputError(f"{name} in {self.file} has type number {number}, which the gguf package does not know.")
        weights, size = GGML_QUANT_SIZES[kind := GGMLQuantizationType(number)]
        rows = Region(self.file, offset, (math.prod(shape[:-1]), shape[-1] // weights * size), np.dtype(np.uint8))
        if shape[-1] % weights:
            raise InputError(f"{name} in {self.file} has rows of {shape[-1]}, which {kind.name} cannot hold.")
        if offset + math.prod(rows.shape) > len(self.data):
            raise InputError(f"{self.file} is cut short in {name}. Download it again.")
        return Tensor(name, shape, kind, rows)

    def _take(self, layout: str) -> tuple[Any, ...]:
        values = struct.unpack_from(f"<{layout}", self.data, self.place)
        self.place += struct.calcsize(f"<{layout}")
        return values

    def _string(self) -> str:
        start = self.place + 8
        self.place = start + struct.unpack_from("<Q", self.data, self.place)[0]
        if self.place > len(self.data):
            raise ValueError("past the end")
        return self.data[start : self.place].decode(errors="replace")

    def _value(self, kind: int) -> Any:
        if kind != _ARRAY:
            return self._string() if kind == _STRING else self._take(_NUMBERS[kind])[0]
        kind, count = self._take("IQ")
        if kind in _NUMBERS:
            return list(self._take(f"{count}{_NUMBERS[kind]}"))
        return [self._value(kind) for _ in range(count)]
