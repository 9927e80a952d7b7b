"""The weights of a folder that transformers saved, checked against the model's table before any is read."""

import logging
import math
import re
from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from headrace.checkpoint.codes import Coded
from headrace.checkpoint.folder import saving_rank, weight_files
from headrace.checkpoint.quantised import Format
from headrace.checkpoint.quantised.module import Module
from headrace.checkpoint.tensor_files import Entry, list_tensors
from headrace.checkpoint.tensors import FLOAT_TYPES, TensorSource
from headrace.errors import InputError
from headrace.models.base import Model
from headrace.models.coding import Coding
from headrace.models.weights import Stored

log = logging.getLogger(__name__)

# Calibrated ranges of activations and of the KV cache. Ours are taken from each row, or are not needed.
_RANGES = re.compile(r"\.(input|output|q|k|v|kv)_(scale|zero_point|scale_ub)$|\.weight_shape$")


class Safetensors(TensorSource):
    """Grok-2's experts were saved by eight ranks, each in a file of its own and under the same names. Those pieces are
    joined along the experts' inner width.
    """

    def __init__(self, folder: Path, model: Model, quantised_as: Format | None = None) -> None:
        self._folder, self._format = folder, quantised_as
        self._found: dict[str, list[Entry]] = defaultdict(list)
        for file in sorted(weight_files(folder), key=saving_rank):
            for entry in list_tensors(file):
                if name := model.table_name(entry.name):
                    self._found[name].append(entry)
        wanted = {one.name: one for weight in model.table.distinct() for t in weight.stored for one in t.matrices()}
        self._coded: dict[str, tuple[Module, Coding]] = {}
        used = {name for tensor in wanted.values() for name in self._check(tensor)}
        self._explain_unused(sorted(name for name in self._found.keys() - used if not _RANGES.search(name)))
        plain = [name for name, tensor in wanted.items() if len(tensor.axes) > 1 and name not in self._coded]
        types = {self._found[name][0].dtype for name in plain or ["model.norm.weight"]}
        self.dtype = FLOAT_TYPES[types.pop() if len(types) == 1 else "F32"]

    def coding(self, matrix: Stored) -> Coding | None:
        return self._coded[matrix.name][1] if matrix.name in self._coded else None

    def order(self, matrix: Stored) -> NDArray[np.intp]:
        groups = self._coded[matrix.name][0].input_groups() if matrix.name in self._coded else None
        return super().order(matrix) if groups is None else groups.argsort(kind="stable")

    def read_codes(self, matrix: Stored, rows: slice, columns: slice, groups: slice) -> Coded:
        assert self._format
        return self._format.read(*self._coded[matrix.name], rows, columns, groups)

    def read_plain(self, tensor: Stored, index: tuple[slice, ...]) -> NDArray[Any]:
        pieces, axis = self._found[tensor.name], _joined_axis(tensor) or 0
        start, end, size, blocks = index[axis].start, index[axis].stop, pieces[0].shape[axis], []
        for place in range(start // size, math.ceil(end / size)):
            within = slice(max(start - place * size, 0), min(end - place * size, size))
            blocks.append(pieces[place].read((*index[:axis], within, *index[axis + 1 :])))
        return blocks[0] if len(blocks) == 1 else np.concatenate(blocks, axis)

    def _check(self, tensor: Stored) -> list[str]:
        """Returns the names that hold the tensor."""
        if self._format and len(tensor.axes) == 2:
            module = Module(
                self._folder, tensor.name.removesuffix("weight"), tensor.shape[0], tensor.shape[1], self._found
            )
            if coding := self._format.coding(module):
                self._coded[tensor.name] = module, module.with_order(coding)
                return module.used
        if tensor.name not in self._found:
            is_packed = any(
                tensor.name.replace(".weight", end) in self._found for end in (".qweight", ".weight_packed")
            )
            hint = " It is there in packed form, which no quantization_config describes." * is_packed
            raise InputError(f"{self._folder} has no tensor {tensor.name}, which its config.json calls for.{hint}")
        pieces, axis = self._found[tensor.name], _joined_axis(tensor)
        if axis is None or saving_rank(pieces[0].file) < 0:
            del pieces[1:]  # some checkpoints repeat a tensor in two files
        for piece in pieces:
            if piece.dtype not in FLOAT_TYPES:
                raise InputError(f"{piece} is {piece.dtype}, which no quantization_config in config.json explains.")
            joined = [size * len(pieces) if place == axis else size for place, size in enumerate(piece.shape)]
            if tuple(joined) != tensor.shape:
                split = f" in each of {len(pieces)} files. Is one missing?" if saving_rank(piece.file) >= 0 else "."
                raise InputError(
                    f"config.json implies {list(tensor.shape)} for {piece.name}, but {piece.file} has "
                    f"{list(piece.shape)}{split}"
                )
        return [tensor.name]

    def _explain_unused(self, names: list[str]) -> None:
        def is_blank(entry: Entry) -> bool:  # some quantisers give every module a bias
            return entry.name.endswith(".bias") and entry.dtype in FLOAT_TYPES and not entry.read().any()

        if unused := [name for name in names if not is_blank(self._found[name][0])]:
            log.warning("The config has no use for %d stored tensors, such as %s.", len(unused), unused[0])


def _joined_axis(tensor: Stored) -> int | None:
    return next((place for place, axis in enumerate(tensor.axes) if axis.name == "expert_inner"), None)
