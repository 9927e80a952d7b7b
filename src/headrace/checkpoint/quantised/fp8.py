"""FP8 weights, with one scale for the whole, for each row, or for each block."""

from typing import Annotated, Literal

import msgspec
import numpy as np

from headrace.checkpoint.codes import Coded
from headrace.checkpoint.quantised.module import Format, Module
from headrace.models.coding import Coding, float8

Size = Annotated[int, msgspec.Meta(gt=0)]


class Fp8(Format):
    weight_block_size: tuple[Size, Size] | None = None
    fmt: Literal["e4m3"] = "e4m3"

    @property
    def usual(self) -> Coding:
        return float8(self.weight_block_size[1] if self.weight_block_size else 0)

    def coding(self, module: Module) -> Coding | None:
        if "weight" not in module or not module["weight"].dtype.startswith("F8"):
            return None
        module.expect("weight", ["F8_E4M3"], (module.outputs, module.inputs))
        return float8(module.expect_scales(_scales(module), [self.weight_block_size] if self.weight_block_size else []))

    def read(self, module: Module, coding: Coding, rows: slice, columns: slice, groups: slice) -> Coded:
        codes = module["weight"].read((rows, columns)).view(np.uint8)
        return Coded(codes, module.scales(_scales(module), rows, groups))


def _scales(module: Module) -> str:
    return "weight_scale_inv" if "weight_scale_inv" in module else "weight_scale"  # both are multiplied
