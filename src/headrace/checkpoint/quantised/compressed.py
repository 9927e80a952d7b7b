"""compressed-tensors: integers packed along the inputs, or a byte for each weight. Codes and zeros are signed."""

import math
from typing import Annotated, Any, Literal

import msgspec
import numpy as np

from headrace.checkpoint.codes import Coded
from headrace.checkpoint.quantised.fp8 import Size
from headrace.checkpoint.quantised.module import Format, Module
from headrace.models.coding import Coding, float8

_Layout = Literal["pack-quantized", "float-quantized", "int-quantized", "naive-quantized", "mixed-precision", "dense"]


class _Weights(msgspec.Struct):
    num_bits: Literal[2, 4, 8] = 8
    type: Literal["int", "float"] = "int"
    symmetric: bool = True
    strategy: Literal["tensor", "channel", "group", "block"] | None = None
    group_size: int | None = None
    block_structure: tuple[Size, Size] | None = None

    def __post_init__(self) -> None:
        if self.type == "float" and self.num_bits != 8:
            raise ValueError(f"its floats have {self.num_bits} bits, and not 8")

    @property
    def block(self) -> tuple[int, int]:
        return self.block_structure or (1, max(self.group_size or 0, 0))


class _Group(msgspec.Struct):
    weights: _Weights
    format: _Layout | None = None


class _Sparsity(msgspec.Struct):
    format: Literal["dense"] = "dense"


class CompressedTensors(Format):
    config_groups: Annotated[dict[str, _Group], msgspec.Meta(min_length=1)]
    format: _Layout = "dense"
    sparsity_config: _Sparsity | None = None
    transform_config: dict[str, Any] | None = None

    def __post_init__(self) -> None:
        if self.transform_config:
            raise ValueError("it has a transform_config, which rotates the activations")

    @property
    def usual(self) -> Coding:
        first = self._kinds[0]
        if first.type == "float":
            return float8(first.block[1])
        return Coding(first.num_bits, first.block[1], "bfloat16", has_zeros=not first.symmetric)

    @property
    def _kinds(self) -> list[_Weights]:
        return [group.weights for group in self.config_groups.values()]

    def coding(self, module: Module) -> Coding | None:
        outputs, inputs, bits = module.outputs, module.inputs, 8
        if is_packed := "weight_packed" in module:
            shapes = ((outputs, math.ceil(inputs * kind.num_bits / 32)) for kind in self._kinds)
            bits = self._kinds[module.expect("weight_packed", ["I32"], *shapes)].num_bits
        elif "weight" in module and module["weight"].dtype.startswith(("F8", "I8")):
            module.expect("weight", ["F8_E4M3", "I8"], (outputs, inputs))
        else:
            return None
        group = module.expect_scales("weight_scale", (kind.block for kind in self._kinds))
        if not is_packed and module["weight"].dtype != "I8":
            return float8(group)
        may_lack_zeros = any(kind.symmetric for kind in self._kinds)
        if has_zeros := "weight_zero_point" in module or not may_lack_zeros:
            shape = module["weight_scale"].shape
            if is_packed and module["weight_zero_point"].dtype == "I32":
                module.expect("weight_zero_point", ["I32"], (math.ceil(outputs * bits / 32), *shape[1:2]))
            else:
                module.expect("weight_zero_point", ["I8"], shape)
        return Coding(bits, group, module.scale_dtype("weight_scale"), has_zeros)

    def read(self, module: Module, coding: Coding, rows: slice, columns: slice, groups: slice) -> Coded:
        if "weight_packed" in module:
            codes = module.fields("weight_packed", coding.bits, 1, rows, columns)
        else:
            codes = module["weight"].read((rows, columns)).view(np.uint8) ^ np.uint8(coding.middle)
        zeros: Any = None
        if coding.has_zeros and module["weight_zero_point"].dtype == "I32":
            zeros = module.fields("weight_zero_point", coding.bits, 0, groups, rows).T
        elif coding.has_zeros:
            zeros = module.scales("weight_zero_point", rows, groups).astype(np.int16) + coding.middle
        return Coded(codes, module.scales("weight_scale", rows, groups), zeros)
