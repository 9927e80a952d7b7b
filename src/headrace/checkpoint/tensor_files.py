"""The tensors in a safetensors file. The library checks the file; it cannot give FP8 to NumPy, so we map it."""

import json
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from headrace.checkpoint.codes import FLOAT8
from headrace.checkpoint.tensors import FLOAT_TYPES, Region
from headrace.errors import InputError

_TYPES = FLOAT_TYPES | {
    "F8_E4M3": FLOAT8,
    "I8": np.dtype(np.int8),
    "I32": np.dtype(np.int32),
    "I64": np.dtype(np.int64),
}
_LARGEST_HEADER = 100_000_000  # the format's own limit


class Entry(NamedTuple):
    file: Path
    name: str
    shape: tuple[int, ...]
    dtype: str
    offset: int

    def __str__(self) -> str:
        return f"{self.name} in {self.file}"

    def read(self, index: Any = ...) -> NDArray[Any]:
        return Region(self.file, self.offset, self.shape, _TYPES[self.dtype]).read(index)


def list_tensors(file: Path) -> list[Entry]:
    if not file.is_file():
        raise InputError(f"{file} is missing. Weights must be safetensors; --load-format dummy runs without any.")
    try:
        with safe_open(file, framework="numpy"):
            return [entry for entry, _ in _header(file)]
    except (SafetensorError, OSError) as error:
        raise InputError(f"{file} {_damage(file) or f'cannot be read ({error})'}. Download it again.") from None


def _header(file: Path) -> list[tuple[Entry, int]]:
    """Each tensor and where it ends, in the file's order."""
    with file.open("rb") as stream:
        size = min(int.from_bytes(stream.read(8), "little"), _LARGEST_HEADER)
        listed = json.loads(stream.read(size))
    entries = []
    for name in listed.keys() - {"__metadata__"}:
        start, end = (8 + size + offset for offset in listed[name]["data_offsets"])
        entries.append((Entry(file, name, tuple(listed[name]["shape"]), listed[name]["dtype"], start), end))
    return sorted(entries, key=lambda pair: pair[1])


def _damage(file: Path) -> str | None:
    try:
        return next(f"is cut short in {entry.name}" for entry, end in _header(file) if end > file.stat().st_size)
    except (StopIteration, OSError, ValueError, LookupError, TypeError, AttributeError):
        return None
