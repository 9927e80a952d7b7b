"""Loading one rank's slice of each weight straight into its place on the device, a slab at a time."""

import dataclasses
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from headrace.backends.torch.arrays import as_tensor, torch_dtype
from headrace.backends.torch.matrix import Matrix
from headrace.checkpoint.slabs import Slab, coded_arrays, input_order, read_packed, slabs
from headrace.checkpoint.tensors import TensorSource, read_as
from headrace.models.sharding import Shard
from headrace.models.weights import Role, Stored, Table, Weight
from headrace.terminal import progress_bar

Loaded = Matrix | Tensor


def load_weights(
    table: Table[Weight], source: TensorSource, shard: Shard, dtype: np.dtype[Any], device: torch.device, threads: int
) -> Table[Loaded]:
    tasks: list[Callable[[], None]] = []

    def zeros(shape: tuple[int, ...], dtype: np.dtype[Any]) -> Tensor:
        return torch.zeros(shape, dtype=torch_dtype(dtype), device=device)

    def copy(slab: Slab, dtype: np.dtype[Any], whole: Tensor) -> None:
        whole[slab.target].copy_(as_tensor(read_as(source, slab.tensor, slab.source, dtype)))

    def copy_codes(slab: Slab, weight: Weight, wholes: list[Tensor]) -> None:
        for whole, block in zip(wholes, read_packed(source, slab, weight, shard), strict=True):
            whole[slab.target[:-1]].copy_(as_tensor(block))

    def fused(parts: tuple[Stored, ...], dtype: np.dtype[Any]) -> Tensor:
        whole = zeros(shard.fused_shape(parts), dtype)
        tasks.extend(partial(copy, slab, dtype, whole) for slab in slabs(parts, shard))
        return whole

    def load(weight: Weight) -> Loaded:
        if weight.role is Role.SCALE:
            return fused(weight.parts, np.dtype(np.float32))
        bias, inputs = fused(weight.biases, dtype) if weight.biases else None, weight.parts[0].axes[-1]
        if not (coding := shard.coding(weight)):
            return Matrix(fused(weight.parts, dtype), bias)
        wholes = [zeros(*array) for array in coded_arrays(weight, shard)]
        tasks.extend(partial(copy_codes, slab, weight, wholes) for slab in slabs(weight.parts, shard))
        matrix = Matrix(wholes[0], bias, coding, shard.cut(inputs).size, *wholes[1:])  # type: ignore[arg-type]
        if not coding.is_reordered:
            return matrix
        order = as_tensor(input_order(source, weight, shard)[..., : matrix.inputs]).to(device)
        return dataclasses.replace(matrix, order=order, reads_all_ranks=shard.is_split(inputs))

    loaded = {weight: load(weight) for weight in table.distinct()}
    with progress_bar("Loading weights", len(tasks)) as advance, ThreadPoolExecutor(threads) as pool:
        for _ in pool.map(lambda task: task(), tasks):
            advance(int(shard.rank == 0))
    for weight, value in loaded.items():
        if isinstance(value, Tensor):
            value += weight.offset
    return table.map(loaded.__getitem__)


def live_bytes(weights: Table[Loaded]) -> int:
    return weights.nbytes(lambda w: (w.weight, w.bias, w.scales, w.zeros, w.order) if isinstance(w, Matrix) else (w,))
