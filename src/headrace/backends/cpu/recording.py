"""The list of calls that tracing a model makes, and the buffers that those calls share."""

import math
import weakref
from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from headrace.backends.cpu import layout
from headrace.backends.cpu.isa import active_isa
from headrace.backends.cpu.program import Argument, Call

_ROW_GRAIN = 12


@dataclass(frozen=True, eq=False)
class Tensor:
    data: NDArray[Any]  # [most rows, padded width], plain or as an operand
    width: int
    rows: NDArray[np.int64]  # a counter


class Recording:
    def __init__(self) -> None:
        self.calls: list[Call] = []
        self._spare: dict[object, list[NDArray[Any]]] = defaultdict(list)
        self._offsets: dict[tuple[int, int], NDArray[np.int64]] = {}

    def take_calls(self) -> list[Call]:
        calls, self.calls = self.calls, []
        return calls

    def by_rows(self, kernel: str, over: Tensor, /, **arguments: Argument) -> None:
        self.calls.append(Call(kernel, over.rows, _ROW_GRAIN, 1, rows=over.rows, grain=_ROW_GRAIN, **arguments))

    def chunk_offsets(self, inputs: int, chunk: int = layout.CHUNK) -> NDArray[np.int64]:
        return self._offsets.setdefault((inputs, chunk), np.arange(inputs // layout.PANEL) * chunk)

    def like(self, x: Tensor, width: int, operand: DTypeLike | None = None) -> Tensor:
        return self.tensor(x.rows, len(x.data), width, operand)

    def tensor(self, rows: NDArray[np.int64], most_rows: int, width: int, operand: DTypeLike | None = None) -> Tensor:
        """An operand of that type, or plain. A buffer is used again once its tensor is let go, so layers share them."""
        tile_rows = active_isa().tile_rows
        shape = math.ceil(most_rows / tile_rows) * tile_rows, layout.padded(width)
        spare = self._spare[shape, width, str(operand)]
        data = spare.pop() if spare else layout.zeros(shape, np.float32 if operand is None else operand)
        weakref.finalize(tensor := Tensor(data, width, rows), spare.append, data)
        return tensor
