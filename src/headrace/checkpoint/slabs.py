"""Cutting one rank's share of a weight into slabs, so that loading never holds much of it twice."""

import itertools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from headrace.checkpoint.codes import Coded, packed_words, recode
from headrace.checkpoint.tensors import TensorSource
from headrace.models.coding import CODE_MULTIPLE, Coding
from headrace.models.sharding import Cut, Shard
from headrace.models.weights import Stored, Weight

_SLAB_ELEMENTS = 4 << 20


class Slab(NamedTuple):
    tensor: Stored
    source: tuple[slice, ...]
    target: tuple[slice, ...]  # in an array of `Shard.fused_shape`, whose padding no slab covers


def slabs(parts: tuple[Stored, ...], shard: Shard) -> Iterator[Slab]:
    outputs, first_output = max(len(parts[0].axes) - 2, 0), 0
    for part in parts:
        cuts = [shard.cut(axis) for axis in part.axes]
        height = math.ceil(_SLAB_ELEMENTS / math.prod(cut.size for cut in cuts[outputs + 1 :]))
        axes = []
        for place, cut in enumerate(cuts):
            stride = 1 if place < outputs else height if place == outputs else cut.size
            shift = first_output * (place == outputs) - cut.start
            bounds = [(start, min(start + stride, cut.end)) for start in range(cut.start, cut.end, stride)]
            axes.append([(slice(start, end), slice(start + shift, end + shift)) for start, end in bounds])
        for pairs in itertools.product(*axes):
            yield Slab(part, *zip(*pairs, strict=True))
        first_output += cuts[outputs].size


def coded_width(weight: Weight, shard: Shard) -> int:
    inputs = shard.cut(weight.parts[0].axes[-1]).size
    return inputs + -inputs % CODE_MULTIPLE


def read_coded(source: TensorSource, slab: Slab, held: Coding, width: int) -> Coded:
    """A slab's whole rows, of `coded_width`."""
    *expert, rows, columns = slab.source
    matrix = slab.tensor.matrix(expert[0].start) if expert else slab.tensor
    stored = source.coding(matrix)
    assert stored
    return recode(source.read_sorted(matrix, rows, columns), columns, stored, held, width)


def coded_arrays(weight: Weight, shard: Shard) -> list[tuple[tuple[int, ...], np.dtype[Any]]]:
    """The shapes and types of a rank's words, its scales and any zeros."""
    coding, rows, width = shard.coding(weight), shard.fused_shape(weight.parts)[:-1], coded_width(weight, shard)
    assert coding
    groups = [coding.scale_dtype, *["float16"] * coding.has_zeros]
    words = (*rows, width * coding.bits // 32), np.dtype(np.int32)
    return [words, *(((*rows, coding.groups(width)), np.dtype(name)) for name in groups)]


def read_packed(source: TensorSource, slab: Slab, weight: Weight, shard: Shard) -> list[NDArray[Any]]:
    """A slab's rows of each of the `coded_arrays`."""
    coding = shard.coding(weight)
    assert coding
    codes, *groups = read_coded(source, slab, coding, coded_width(weight, shard))
    return [packed_words(codes, coding), *(array for array in groups if array is not None)]


def input_order(source: TensorSource, weight: Weight, shard: Shard) -> NDArray[np.int32]:
    """[experts if any, coded width]: where each of this rank's sorted inputs lies among all ranks' laid end to end."""
    part = weight.parts[0]
    inputs, own = part.axes[-1], shard.cut(part.axes[-1])
    places = np.arange(part.shape[-1])
    for other in reversed(shard.all_ranks() if shard.is_split(inputs) else []):
        cut = other.cut(inputs)
        places[cut.start : cut.end] = other.rank * cut.size + np.arange(cut.end - cut.start)
    stack = shard.cut(part.axes[0]) if len(part.axes) == 3 else Cut(0, 1, 1)
    orders = np.zeros((stack.size, coded_width(weight, shard)), np.int32)
    for row, expert in enumerate(range(stack.start, stack.end)):
        orders[row, : own.end - own.start] = places[source.order(part.matrix(expert))[own.start : own.end]]
    return orders if len(part.axes) == 3 else orders[0]
