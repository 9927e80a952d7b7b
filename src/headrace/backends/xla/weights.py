"""Weights on a mesh. Each is its ranks' shards laid end to end along its first axis, even one that all ranks repeat.

There is thus one sharding, and no way to forget it. A shard is read by itself and goes straight to its device.
"""

from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from numpy.typing import NDArray

from headrace.backends.xla.matrix import Matrix
from headrace.checkpoint.slabs import coded_arrays, coded_width, input_order, read_packed, slabs
from headrace.checkpoint.tensors import TensorSource, read_as
from headrace.models.sharding import Shard
from headrace.models.weights import Role, Stored, Table, Weight
from headrace.terminal import progress_bar

AXIS = "ranks"
BY_RANK = PartitionSpec(AXIS)
_READERS = 8
_FLOAT32 = np.dtype(np.float32)


def abstract_array(shard_shape: tuple[int, ...], dtype: Any, mesh: Mesh) -> jax.ShapeDtypeStruct:
    shape = mesh.size * shard_shape[0], *shard_shape[1:]
    return jax.ShapeDtypeStruct(shape, dtype, sharding=NamedSharding(mesh, BY_RANK))


def abstract_weights(
    table: Table[Weight], shard: Shard, dtype: np.dtype[Any], mesh: Mesh, experts_dtype: np.dtype[Any]
) -> list[Any]:
    """One entry for each of the table's distinct weights, with nothing allocated."""

    def fused(parts: tuple[Stored, ...]) -> jax.ShapeDtypeStruct | None:
        if not parts:
            return None
        return abstract_array(shard.fused_shape(parts), (_FLOAT32, dtype, experts_dtype)[len(parts[0].axes) - 1], mesh)

    def abstract(weight: Weight) -> Any:
        if weight.role is Role.SCALE:
            return fused(weight.parts)
        if not (coding := shard.coding(weight)):
            return Matrix(fused(weight.parts), bias=fused(weight.biases))
        arrays = [abstract_array((*s[:-2], s[-1], s[-2]), kind, mesh) for s, kind in coded_arrays(weight, shard)]
        order = *shard.fused_shape(weight.parts)[:-2], coded_width(weight, shard)
        return Matrix(
            arrays[0],
            arrays[1],
            zeros=arrays[2] if coding.has_zeros else None,
            order=abstract_array(order, np.int32, mesh) if coding.is_reordered else None,
            bias=fused(weight.biases),
            coding=coding,
            reads_all_ranks=shard.is_split(weight.parts[0].axes[-1]),
        )

    return [abstract(weight) for weight in table.distinct()]


def load_weights(
    table: Table[Weight],
    source: TensorSource,
    shard: Shard,
    dtype: np.dtype[Any],
    mesh: Mesh,
    experts_dtype: np.dtype[Any],
    threads: int,
) -> list[Any]:
    def load(weight: Weight, abstract: Any) -> Any:
        return distribute(abstract, shard, mesh, partial(_read_shard, source, weight, dtype))

    abstracts, loaded = abstract_weights(table, shard, dtype, mesh, experts_dtype), []
    with progress_bar("Loading weights", len(abstracts)) as advance, ThreadPoolExecutor(min(threads, _READERS)) as pool:
        for value in pool.map(load, table.distinct(), abstracts):
            loaded.append(value)
            advance(1)
    return loaded


def distribute(abstract: Any, shard: Shard, mesh: Mesh, read: Callable[[Shard], list[NDArray[Any]]]) -> Any:
    """The live twin of a tree of abstract arrays, with one rank's blocks on the host at a time."""
    shapes, structure = jax.tree.flatten(abstract)
    on_devices = [
        jax.block_until_ready(jax.device_put([b.view(s.dtype) for b, s in zip(read(own), shapes, strict=True)], device))
        for own, device in zip(shard.all_ranks(), mesh.devices, strict=True)
        if device in mesh.local_devices
    ]
    wholes = zip(shapes, zip(*on_devices, strict=True), strict=True)
    return jax.tree.unflatten(
        structure, [jax.make_array_from_single_device_arrays(s.shape, s.sharding, a) for s, a in wholes]
    )


def zeros(abstract: jax.ShapeDtypeStruct, mesh: Mesh) -> jax.Array:
    shape = abstract.shape[0] // mesh.size, *abstract.shape[1:]
    return jax.make_array_from_callback(abstract.shape, abstract.sharding, lambda _: np.zeros(shape, abstract.dtype))


def _read_shard(source: TensorSource, weight: Weight, dtype: np.dtype[Any], shard: Shard) -> list[NDArray[Any]]:
    """In the order of a `Matrix`'s fields."""

    def fused(parts: tuple[Stored, ...], dtype: np.dtype[Any]) -> NDArray[Any]:
        block = np.zeros(shard.fused_shape(parts), dtype)
        for slab in slabs(parts, shard):
            block[slab.target] = read_as(source, slab.tensor, slab.source, dtype)
        return block

    if weight.role is Role.SCALE:
        return [fused(weight.parts, _FLOAT32) + np.float32(weight.offset)]
    biases = [fused(weight.biases, _FLOAT32)] if weight.biases else []
    if not weight.coding:
        return [fused(weight.parts, dtype), *biases]
    arrays = [np.zeros(shape, kind) for shape, kind in coded_arrays(weight, shard)]
    for slab in slabs(weight.parts, shard):
        for array, block in zip(arrays, read_packed(source, slab, weight, shard), strict=True):
            array[slab.target[:-1]] = block
    orders = [input_order(source, weight, shard)] if weight.coding.is_reordered else []
    return [*(array.swapaxes(-1, -2) for array in arrays), *orders, *biases]


def bytes_per_device(arrays: Any, mesh: Mesh) -> list[int]:
    """Of this process's devices, read from the live arrays."""
    sizes = Counter[Any]()
    for array in jax.tree.leaves(arrays):
        sizes.update({piece.device: piece.data.nbytes for piece in array.addressable_shards})
    return [sizes[device] for device in mesh.local_devices]
