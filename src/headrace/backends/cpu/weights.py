"""Loading weights into the layout of the kernels, a slab at a time."""

import contextlib
import math
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from headrace.backends.cpu.layout import PANEL, padded, zeros
from headrace.backends.cpu.program import Call, Team, counter
from headrace.checkpoint.codes import FLOAT8, packed_planes
from headrace.checkpoint.slabs import Slab, input_order, read_coded, slabs
from headrace.checkpoint.tensors import BFLOAT16, TensorSource, read_as
from headrace.models.coding import Coding
from headrace.models.sharding import Shard
from headrace.models.weights import Role, Table, Weight
from headrace.terminal import progress_bar


@dataclass(frozen=True)
class Matrix:
    panels: NDArray[Any]  # [experts if any, panels, inputs, what an input has in a panel]; see the layout
    outputs: int  # before padding; of a gated matrix, after the gate
    true_inputs: int
    bias: NDArray[np.float32] | None
    coding: Coding | None = None
    scales: NDArray[Any] | None = None
    zeros: NDArray[np.float16] | None = None
    order: NDArray[np.int32] | None = None
    adapters: NDArray[np.void] | None = None  # [slots]
    adapter_width: int = 0

    @property
    def inputs(self) -> int:
        return int(self.panels.shape[-2])


Loaded = Matrix | NDArray[np.float32]


def load_weights(
    table: Table[Weight], source: TensorSource, shard: Shard, dtype: np.dtype[Any], threads: int
) -> Table[Loaded]:
    loaded: dict[Weight, Loaded] = {w: _scale(w, source) for w in table.distinct() if w.role is Role.SCALE}
    tasks: list[Callable[[], None]] = []
    for weight, arrays in _allocate((w for w in table.distinct() if w.role is not Role.SCALE), dtype):
        loaded[weight] = matrix = Matrix(
            outputs=_outputs(weight),
            true_inputs=weight.parts[0].shape[-1],
            bias=_bias(weight, source, arrays["panels"].shape[-3]),
            coding=weight.coding,
            order=input_order(source, weight, shard) if weight.coding and weight.coding.is_reordered else None,
            **arrays,
        )
        for part, columns in zip(weight.parts, part_columns(weight), strict=True):
            tasks += [partial(_pack, source, slab, columns[slab.source[-2]], matrix) for slab in slabs((part,), shard)]
    with progress_bar("Loading weights", len(tasks)) as advance, ThreadPoolExecutor(threads) as pool:
        for _ in pool.map(lambda task: task(), tasks):
            advance(1)
    return table.map(loaded.__getitem__)


def narrow_weights(table: Table[Weight], originals: Table[Loaded], dtype: np.dtype[Any], threads: int) -> Table[Loaded]:
    """The weights of the 4-bit copy. Made from the loaded ones, they add little to a start."""
    loaded: dict[Weight, Loaded] = {}
    table.zip(originals, loaded.__setitem__)
    calls = []
    for weight, arrays in _allocate((weight for weight in table.distinct() if weight.coding), dtype):
        original = loaded[weight]
        assert isinstance(original, Matrix)
        loaded[weight] = replace(original, coding=weight.coding, **arrays)
        sizes = counter(math.prod(original.panels.shape[:-2])), 1, 1
        outputs = {"words": arrays["panels"].view(np.int32), "scales": arrays["scales"]}
        calls.append(
            Call("narrowing.narrow", *sizes, panels=original.panels, chunks=original.inputs // PANEL, **outputs)
        )
    with contextlib.closing(Team(threads)) as team:
        team.run(*team.prepare(calls))
    return table.map(loaded.__getitem__)


def live_bytes(weights: Table[Loaded]) -> int:
    return weights.nbytes(lambda w: (w.panels, w.bias, w.scales, w.zeros, w.order) if isinstance(w, Matrix) else (w,))


def _allocate(weights: Iterable[Weight], dtype: np.dtype[Any]) -> Iterator[tuple[Weight, dict[str, Any]]]:
    """In one allocation, in the order of use: a token's pass then reads one long run of huge pages."""
    wanted = {weight: _arrays(weight, dtype) for weight in weights}
    ends = np.cumsum([math.prod(shape) * kind.itemsize for own in wanted.values() for shape, kind in own.values()])
    spaces = iter(np.split(zeros(int(ends[-1]), np.uint8), ends[:-1]))
    for weight, own in wanted.items():
        yield weight, {name: next(spaces).view(kind).reshape(shape) for name, (shape, kind) in own.items()}


def _outputs(weight: Weight) -> int:
    return weight.parts[0].shape[-2] if weight.role is Role.GATED else sum(part.shape[-2] for part in weight.parts)


def _arrays(weight: Weight, dtype: np.dtype[Any]) -> dict[str, tuple[tuple[int, ...], np.dtype[Any]]]:
    panels = *weight.parts[0].shape[:-2], padded(_outputs(weight)) * (2 if weight.role is Role.GATED else 1) // PANEL
    inputs, coding = padded(weight.parts[0].shape[-1]), weight.coding
    if not coding:
        return {"panels": ((*panels, inputs, PANEL), dtype)}
    by_group = *panels, coding.groups(inputs), PANEL
    return {
        "panels": ((*panels, inputs, PANEL * coding.bits // 8), FLOAT8 if coding.is_float else np.dtype(np.uint8)),
        "scales": (by_group, np.dtype(coding.scale_dtype)),
    } | ({"zeros": (by_group, np.dtype(np.float16))} if coding.has_zeros else {})


def part_columns(weight: Weight) -> Iterator[NDArray[np.intp]]:
    """For each part, where its outputs go among the packed matrix's."""
    half, start = PANEL // 2, 0
    for index, part in enumerate(weight.parts):
        outputs = np.arange(part.shape[-2])
        yield outputs // half * PANEL + index * half + outputs % half if weight.role is Role.GATED else start + outputs
        start += part.shape[-2]


def _pack(source: TensorSource, slab: Slab, columns: NDArray[np.intp], matrix: Matrix) -> None:
    def place(block: NDArray[Any] | None, panels: NDArray[Any] | None, unit: type[np.generic] | None = None) -> None:
        if block is not None and panels is not None:
            panels = panels[slab.source[0].start] if panels.ndim == 4 else panels
            block = np.ascontiguousarray(block).view(unit or f"u{block.itemsize}")
            _transpose(
                block, columns, panels.reshape(len(panels), -1).view(block.dtype).reshape(len(panels), -1, PANEL)
            )

    if not (coding := matrix.coding):
        values = read_as(source, slab.tensor, slab.source, matrix.panels.dtype).reshape(len(columns), -1)
        if values.shape[1] < matrix.inputs:
            values = np.pad(values, ((0, 0), (0, matrix.inputs - values.shape[1])))
        place(values, matrix.panels, np.uint32 if values.dtype == BFLOAT16 else None)
        return
    coded = read_coded(source, slab, coding, matrix.inputs)
    if coding.is_float:
        place(coded.codes, matrix.panels, np.uint16)
    else:
        planes = (
            plane.reshape(len(columns), matrix.inputs // PANEL, -1) for plane in packed_planes(coded.codes, coding, 4)
        )
        place(np.concatenate([p.view(np.uint32) for p in planes], axis=2).reshape(len(columns), -1), matrix.panels)
    place(coded.scales, matrix.scales)
    place(coded.zeros, matrix.zeros)


def _transpose(block: NDArray[Any], columns: NDArray[np.intp], target: NDArray[Any]) -> None:
    # Runs of outputs that stay together, each transposed while it is in the cache.
    breaks = np.flatnonzero((np.diff(columns) != 1) | (columns[1:] % PANEL == 0)) + 1
    for first, end in zip([0, *breaks.tolist()], [*breaks.tolist(), len(columns)], strict=True):
        panel, column = divmod(int(columns[first]), PANEL)
        target[panel, :, column : column + end - first] = block[first:end].T


def _bias(weight: Weight, source: TensorSource, panels: int) -> NDArray[np.float32] | None:
    if not weight.biases:
        return None
    bias = np.zeros(panels * PANEL, np.float32)
    for stored, columns in zip(weight.biases, part_columns(weight), strict=True):
        bias[columns] = source.read(stored, (slice(None),))
    return bias


def _scale(weight: Weight, source: TensorSource) -> NDArray[np.float32]:
    values = source.read(weight.parts[0], (slice(None),)).astype(np.float32) + np.float32(weight.offset)
    return np.pad(values, (0, padded(len(values)) - len(values)))
