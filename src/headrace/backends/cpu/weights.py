"""Loading weights into the layout of the kernels, a slab at a time."""

import math
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from headrace.backends.cpu.layout import PANEL, padded, zeros
from headrace.checkpoint.tensors import TensorSource
from headrace.errors import InputError
from headrace.models.weights import Role, Stored, Table, Weight
from headrace.terminal import progress_bar

_SLAB_ELEMENTS = 4 << 20


@dataclass(frozen=True)
class Matrix:
    panels: NDArray[Any]  # [panels, inputs, PANEL], with the inputs of a bfloat16 matrix in pairs
    outputs: int  # before padding; of a gated matrix, after the gate
    true_inputs: int
    bias: NDArray[np.float32] | None

    @property
    def inputs(self) -> int:
        return int(self.panels.shape[1])


Loaded = Matrix | NDArray[np.float32]


def load_weights(table: Table[Weight], source: TensorSource, dtype: np.dtype[Any], threads: int) -> Table[Loaded]:
    matrices = [weight for weight in table.distinct() if weight.role is not Role.SCALE]
    shapes = [_packed_shape(weight) for weight in matrices]
    # One allocation, in the order of use: a token's pass then reads one long run of huge pages.
    ends = np.cumsum([math.prod(shape) for shape in shapes])
    spaces = np.split(zeros(int(ends[-1]), dtype), ends[:-1])
    loaded: dict[Weight, Loaded] = {w: _scale(w, source) for w in table.distinct() if w.role is Role.SCALE}
    tasks: list[Callable[[], None]] = []
    for weight, shape, space in zip(matrices, shapes, spaces, strict=True):
        bias = _bias(weight, source, shape[0])
        loaded[weight] = matrix = Matrix(space.reshape(shape), _outputs(weight), weight.parts[0].shape[1], bias)
        tasks += [partial(_pack, source, part, rows, at, matrix.panels) for part, rows, at in _slabs(weight)]
    with progress_bar("Loading weights", len(tasks)) as advance, ThreadPoolExecutor(threads) as pool:
        for _ in pool.map(lambda task: task(), tasks):
            advance(1)
    return table.map(loaded.__getitem__)


def live_bytes(weights: Table[Loaded]) -> int:
    return weights.nbytes(lambda value: (value.panels, value.bias) if isinstance(value, Matrix) else (value,))


def _outputs(weight: Weight) -> int:
    return weight.parts[0].shape[0] if weight.role is Role.GATED else sum(part.shape[0] for part in weight.parts)


def _packed_shape(weight: Weight) -> tuple[int, int, int]:
    outputs = padded(_outputs(weight)) * (2 if weight.role is Role.GATED else 1)
    return outputs // PANEL, padded(weight.parts[0].shape[1]), PANEL


def _columns(weight: Weight) -> Iterator[NDArray[np.intp]]:
    """For each part, where its outputs go among the packed matrix's."""
    half, start = PANEL // 2, 0
    for index, part in enumerate(weight.parts):
        outputs = np.arange(part.shape[0])
        yield outputs // half * PANEL + index * half + outputs % half if weight.role is Role.GATED else start + outputs
        start += part.shape[0]


def _slabs(weight: Weight) -> Iterator[tuple[Stored, slice, NDArray[np.intp]]]:
    for part, columns in zip(weight.parts, _columns(weight), strict=True):
        height = padded(math.ceil(_SLAB_ELEMENTS / part.shape[1]))
        for first in range(0, part.shape[0], height):
            rows = slice(first, min(first + height, part.shape[0]))
            yield part, rows, columns[rows]


def _pack(source: TensorSource, part: Stored, rows: slice, columns: NDArray[np.intp], panels: NDArray[Any]) -> None:
    block = source.read(part, (rows, slice(None)))
    if block.dtype != panels.dtype:
        with np.errstate(over="ignore"):
            block = block.astype(panels.dtype)
        if np.isinf(block).any():
            raise InputError(f"{part.name} has values too large for {panels.dtype}. Leave --dtype at auto.")
    count, inputs, _ = panels.shape
    if block.shape[1] < inputs:
        block = np.pad(block, ((0, 0), (0, inputs - block.shape[1])))
    unit = np.uint16 if panels.dtype == np.float16 else np.uint32  # one value, or a pair in bfloat16
    block, target = (
        np.ascontiguousarray(block).view(unit),
        panels.reshape(count, -1).view(unit).reshape(count, -1, PANEL),
    )
    # Runs of outputs that stay together, each transposed while it is in the cache.
    breaks = np.flatnonzero((np.diff(columns) != 1) | (columns[1:] % PANEL == 0)) + 1
    for first, end in zip([0, *breaks.tolist()], [*breaks.tolist(), len(columns)], strict=True):
        panel, column = divmod(int(columns[first]), PANEL)
        target[panel, :, column : column + end - first] = block[first:end].T


def _bias(weight: Weight, source: TensorSource, panels: int) -> NDArray[np.float32] | None:
    if not weight.biases:
        return None
    bias = np.zeros(panels * PANEL, np.float32)
    for stored, columns in zip(weight.biases, _columns(weight), strict=True):
        bias[columns] = source.read(stored, (slice(None),))
    return bias


def _scale(weight: Weight, source: TensorSource) -> NDArray[np.float32]:
    values = source.read(weight.parts[0], (slice(None),)).astype(np.float32) + np.float32(weight.offset)
    return np.pad(values, (0, padded(len(values)) - len(values)))
