"""Which part of each axis a rank holds under tensor parallelism.

Every rank has arrays of the same shape. Where a count does not divide, the last ranks are padded with zeros, which add
nothing to any sum; where there are fewer KV heads than ranks, each is repeated and its query heads are dealt out.
Experts are dealt to `expert_groups` groups of ranks, and within a group each expert is split by its inner width.
Quantised matrices are cut between their groups.
"""

import dataclasses
import math
from dataclasses import dataclass
from typing import NamedTuple

from headrace.errors import InputError
from headrace.models.coding import CODE_MULTIPLE, SMALLEST_GROUP, Coding
from headrace.models.config import DecoderConfig
from headrace.models.ops import Attention
from headrace.models.weights import Axis, Stored, Weight

_ALIGNMENT = 8  # products are fastest on rows of whole 16-byte words
_MOST_PADDING = 0.02  # beyond it, cutting a quantised group in two costs less
_WHOLE = "hidden", "head_dim", "routes"


class Cut(NamedTuple):
    """A rank holds `start` to `end` of an axis, and then zeros up to `size`."""

    start: int
    end: int
    size: int


@dataclass(frozen=True)
class Shard:
    config: DecoderConfig
    rank: int = 0
    ranks: int = 1
    expert_groups: int = 1
    quantised_group: int | None = None  # the largest, if any weight is quantised

    def all_ranks(self) -> list["Shard"]:
        return [dataclasses.replace(self, rank=rank) for rank in range(self.ranks)]

    def cut(self, axis: Axis) -> Cut:
        group, member = divmod(self.rank, members := self.ranks // self.expert_groups)
        if self.ranks == 1 or axis.name in _WHOLE:
            start, end, size = 0, axis.units, axis.units
        elif axis.name == "experts":
            start, end, size = _deal(axis.units, group, self.expert_groups)
        elif axis.name == "expert_inner":
            start, end, size = _deal(axis.units, member, members, self._multiple(axis.units / members))
        elif axis.name in ("query_heads", "kv_heads"):
            start, end, size = self._heads()[axis.name == "kv_heads"]
        elif axis.name == "vocab":
            start, end, size = _deal(axis.units, self.rank, self.ranks, _ALIGNMENT)
        else:
            start, end, size = _deal(axis.units, self.rank, self.ranks, self._multiple(axis.units / self.ranks))
        return Cut(start * axis.unit_size, end * axis.unit_size, size * axis.unit_size)

    def shape(self, tensor: Stored) -> tuple[int, ...]:
        return tuple(self.cut(axis).size for axis in tensor.axes)

    def fused_shape(self, parts: tuple[Stored, ...]) -> tuple[int, ...]:
        """Of the parts stacked along their outputs."""
        shapes, axis = [self.shape(part) for part in parts], max(len(parts[0].axes) - 2, 0)
        return *shapes[0][:axis], sum(shape[axis] for shape in shapes), *shapes[0][axis + 1 :]

    def is_split(self, axis: Axis) -> bool:
        return axis.name not in _WHOLE and self.ranks > (self.expert_groups if axis.name == "expert_inner" else 1)

    def coding(self, weight: Weight) -> Coding | None:
        """Where a cut falls inside a group, groups become smaller and repeat their scales, which changes no weight."""
        coding, part, inputs = weight.coding, weight.parts[0], weight.parts[0].axes[-1]
        if not (coding and coding.group and self.is_split(inputs)):
            return coding
        if coding.is_reordered and inputs.name == "expert_inner":
            raise InputError(f"{part.name} is in act-order, so experts cannot be split. Use --ep-size {self.ranks}.")
        shared = inputs.unit_size * inputs.units // self.config.kv_heads if inputs.name == "query_heads" else 0
        group = math.gcd(coding.group, self.cut(inputs).size, shared if self.ranks > self.config.kv_heads else 0)
        if group < SMALLEST_GROUP:
            raise InputError(
                f"--tp-size {self.ranks} would cut {part.name} inside its groups of {coding.group}. Use 1."
            )
        return dataclasses.replace(coding, group=group)

    def attention(self, spec: Attention) -> Attention:
        queries, keys = self._heads()
        return dataclasses.replace(spec, query_heads=queries.size, kv_heads=keys.size)

    def _multiple(self, share: float) -> int:
        if self.quantised_group is None:
            return _ALIGNMENT
        multiple = max(self.quantised_group, CODE_MULTIPLE)
        while multiple > CODE_MULTIPLE and -share % multiple > share * _MOST_PADDING:
            multiple //= 2
        return multiple

    def _heads(self) -> tuple[Cut, Cut]:
        kv_heads = self.config.kv_heads
        group = self.config.num_attention_heads // kv_heads
        if kv_heads >= self.ranks:
            keys = _deal(kv_heads, self.rank, self.ranks)
            return Cut(keys.start * group, keys.end * group, keys.size * group), keys
        head, copy = divmod(self.rank, copies := self.ranks // kv_heads)
        share = _deal(group, copy, copies)
        if head >= kv_heads:
            return Cut(0, 0, share.size), Cut(0, 0, 1)
        return Cut(head * group + share.start, head * group + share.end, share.size), Cut(head, head + 1, 1)


def _deal(count: int, rank: int, ranks: int, multiple: int = 1) -> Cut:
    size = math.ceil(count / ranks / multiple) * multiple
    return Cut(min(rank * size, count), min((rank + 1) * size, count), size)
