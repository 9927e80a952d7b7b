"""What a format is, and the tensors of one linear module as it finds them."""

import dataclasses
import math
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from headrace.checkpoint.codes import Bytes, Coded, split_fields
from headrace.checkpoint.tensor_files import Entry
from headrace.checkpoint.tensors import FLOAT_TYPES
from headrace.errors import InputError
from headrace.models.coding import Coding


@dataclasses.dataclass
class Module:
    folder: Path
    prefix: str
    outputs: int
    inputs: int
    found: Mapping[str, list[Entry]]
    used: list[str] = dataclasses.field(default_factory=list)
    block_rows: int = 1  # outputs that share a row of scales

    def __contains__(self, suffix: str) -> bool:
        return self.prefix + suffix in self.found

    def __getitem__(self, suffix: str) -> Entry:
        if suffix not in self:
            raise InputError(f"{self.folder} has no tensor {self.prefix}{suffix}, which its quantisation calls for.")
        return self.found[self.prefix + suffix][0]

    def expect(self, suffix: str, dtypes: Collection[str], *shapes: tuple[int, ...]) -> int:
        """Which of the shapes the tensor has."""
        if (entry := self[suffix]).dtype not in dtypes:
            raise InputError(f"{entry} is {entry.dtype}, and only {' or '.join(dtypes)} is supported there.")
        if entry.shape not in shapes:
            raise InputError(
                f"config.json implies {list(shapes[0])} for {entry.name}, but {entry.file} has {list(entry.shape)}."
            )
        self.used.append(self.prefix + suffix)
        return shapes.index(entry.shape)

    def expect_scales(self, suffix: str, blocks: Iterable[tuple[int, int]]) -> int:
        """Scales as [outputs, groups]: of these blocks, of each row, or of the whole. Returns the group."""
        rows, known = self.outputs, dict[tuple[int, ...], tuple[int, int]]()
        for height, group in (*blocks, (1, 0), (rows, 0)):
            known.setdefault(
                (math.ceil(rows / height), math.ceil(self.inputs / (group or self.inputs))), (height, group)
            )
        choices = {**known, (rows,): (1, 0), (1,): (rows, 0), (): (rows, 0)}
        self.block_rows, group = list(choices.values())[self.expect(suffix, FLOAT_TYPES, *choices)]
        return group if group < self.inputs else 0

    def scales(self, suffix: str, rows: slice, groups: slice) -> NDArray[Any]:
        """Or zeros, as `expect_scales` found them laid out."""
        grid = self[suffix].read().reshape(math.ceil(self.outputs / self.block_rows), -1)
        return grid[np.arange(rows.start, rows.stop) // self.block_rows, groups]

    def scale_dtype(self, suffix: str) -> str:
        return FLOAT_TYPES[self[suffix].dtype].name

    def fields(self, suffix: str, bits: int, axis: int, across: slice, along: slice) -> Bytes:
        """[across, along] of the codes that 32-bit words pack along one axis, from their lowest bits up."""
        each = 32 // bits
        words = slice(along.start // each, math.ceil(along.stop / each))
        block = self[suffix].read((across, words)) if axis else self[suffix].read((words, across)).T
        fields = split_fields(np.ascontiguousarray(block).view(np.uint8), bits)
        return fields[:, along.start % each :][:, : along.stop - along.start]

    def input_groups(self) -> NDArray[np.int32] | None:
        return next((self[suffix].read() for suffix in ("g_idx", "weight_g_idx") if suffix in self), None)

    def with_order(self, coding: Coding) -> Coding:
        """Quantisers that take the most active inputs first leave each group scattered."""
        for suffix in ("g_idx", "weight_g_idx"):
            if suffix in self:
                self.expect(suffix, ["I32"], (self.inputs,))
                groups, in_order = self[suffix].read(), np.arange(self.inputs) // (size := coding.group or self.inputs)
                if (np.sort(groups) != in_order).any():
                    raise InputError(f"{self[suffix]} does not deal the inputs into groups of {size}.")
                return dataclasses.replace(coding, is_reordered=bool((groups != in_order).any()))
        return coding


class Format(msgspec.Struct):
    """A `quantization_config`. Which modules are quantised is read from the tensors that are there."""

    @property
    def usual(self) -> Coding:
        """Of the layers' matrices, for dummy weights and for plans."""
        raise NotImplementedError

    def coding(self, module: Module) -> Coding | None:
        """Checks the module's tensors, if it is quantised."""
        raise NotImplementedError

    def read(self, module: Module, coding: Coding, rows: slice, columns: slice, groups: slice) -> Coded:
        raise NotImplementedError
