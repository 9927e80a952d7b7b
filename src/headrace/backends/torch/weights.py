"""Loading one rank's slice of each weight straight into its place on the device, a slab at a time."""

import math
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial

import torch

from headrace.backends.torch.arrays import as_tensor
from headrace.checkpoint.tensors import TensorSource
from headrace.errors import InputError
from headrace.models.sharding import Shard
from headrace.models.weights import Role, Stored, Table, Weight
from headrace.terminal import progress_bar

_SLAB_ELEMENTS = 16 << 20


@dataclass(frozen=True, eq=False)
class Matrix:
    weight: torch.Tensor  # [outputs, inputs]; a gated one has all its gates and then all its up projections
    bias: torch.Tensor | None = None


Loaded = Matrix | torch.Tensor


def load_weights(
    table: Table[Weight], source: TensorSource, shard: Shard, dtype: torch.dtype, device: torch.device, threads: int
) -> Table[Loaded]:
    tasks: list[Callable[[], None]] = []

    def fused(parts: tuple[Stored, ...], dtype: torch.dtype) -> torch.Tensor:
        shapes = [shard.shape(part) for part in parts]
        whole = torch.zeros((sum(shape[0] for shape in shapes), *shapes[0][1:]), dtype=dtype, device=device)
        for part, target in zip(parts, whole.split([shape[0] for shape in shapes]), strict=True):
            tasks.extend(_copies(source, part, shard, target))
        return whole

    loaded: dict[Weight, Loaded] = {}
    for weight in table.distinct():
        if weight.role is Role.SCALE:
            loaded[weight] = fused(weight.parts, torch.float32)
        else:
            loaded[weight] = Matrix(fused(weight.parts, dtype), fused(weight.biases, dtype) if weight.biases else None)
    with progress_bar("Loading weights", len(tasks)) as advance, ThreadPoolExecutor(threads) as pool:
        for _ in pool.map(lambda task: task(), tasks):
            advance(int(shard.rank == 0))
    for weight, value in loaded.items():
        if isinstance(value, torch.Tensor):
            value += weight.offset
    return table.map(loaded.__getitem__)


def live_bytes(weights: Table[Loaded]) -> int:
    return weights.nbytes(lambda value: (value.weight, value.bias) if isinstance(value, Matrix) else (value,))


def _copies(source: TensorSource, part: Stored, shard: Shard, target: torch.Tensor) -> Iterator[Callable[[], None]]:
    rows, *others = cuts = [shard.cut(axis) for axis in part.axes]
    if any(cut.start == cut.end for cut in cuts):
        return
    columns = [slice(cut.start, cut.end) for cut in others]
    height = math.ceil(_SLAB_ELEMENTS / math.prod(cut.size for cut in others))
    for first in range(rows.start, rows.end, height):
        index = slice(first, min(first + height, rows.end)), *columns
        yield partial(_copy, source, part, index, target[first - rows.start :])


def _copy(source: TensorSource, part: Stored, index: tuple[slice, ...], target: torch.Tensor) -> None:
    block = as_tensor(source.read(part, index))
    target = target[tuple(slice(length) for length in block.shape)]
    target.copy_(block)
    if block.dtype != target.dtype == torch.float16 and target.isinf().any():
        raise InputError(f"{part.name} has values too large for float16. Leave --dtype at auto.")
