"""AWQ: codes and zeros packed along the outputs, the even ones of each eight first."""

import math
from typing import Literal

import numpy as np

from headrace.checkpoint.codes import Bytes, Coded
from headrace.checkpoint.quantised.module import Format, Module
from headrace.checkpoint.tensors import FLOAT_TYPES
from headrace.models.coding import Coding


class Awq(Format):
    bits: Literal[4] = 4
    group_size: int = 128
    zero_point: Literal[True] = True
    version: Literal["gemm", "GEMM"] = "gemm"
    format: Literal["gemm", "GEMM"] = "gemm"  # the newer spelling

    @property
    def usual(self) -> Coding:
        return Coding(4, max(self.group_size, 0), has_zeros=True)

    def coding(self, module: Module) -> Coding | None:
        if "qweight" not in module:
            return None
        groups, words = self.usual.groups(module.inputs), math.ceil(module.outputs / 8)
        module.expect("qweight", ["I32"], (module.inputs, words))
        module.expect("qzeros", ["I32"], (groups, words))
        module.expect("scales", FLOAT_TYPES, (groups, module.outputs))
        return Coding(4, self.usual.group, module.scale_dtype("scales"), has_zeros=True)

    def read(self, module: Module, coding: Coding, rows: slice, columns: slice, groups: slice) -> Coded:
        outputs, whole_words = (
            np.arange(rows.start, rows.stop),
            slice(rows.start // 8 * 8, math.ceil(rows.stop / 8) * 8),
        )
        places = outputs // 8 * 8 + outputs % 8 // 2 + outputs % 2 * 4 - whole_words.start

        def unpack(suffix: str, across: slice) -> Bytes:
            return np.asarray(module.fields(suffix, 4, 1, across, whole_words).T[places])

        return Coded(unpack("qweight", columns), module["scales"].read((groups, rows)).T, unpack("qzeros", groups))
