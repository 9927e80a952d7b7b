"""GPTQ: codes packed along the inputs, and zeros along the outputs."""

import math
from typing import Any, Literal

from headrace.checkpoint.codes import Coded
from headrace.checkpoint.quantised.module import Format, Module
from headrace.checkpoint.tensors import FLOAT_TYPES
from headrace.errors import InputError
from headrace.models.coding import Coding

_WIDTHS = 2, 4, 8


class Gptq(Format):
    bits: Literal[2, 4, 8]
    group_size: int = -1
    sym: bool = True
    desc_act: bool = False
    checkpoint_format: Literal["gptq", "gptq_v2"] | None = None
    format: Literal["gptq", "gptq_v2"] = "gptq"  # the newer spelling
    dynamic: dict[str, dict[str, Any]] = {}  # noqa: RUF012  # settings of some modules, by patterns of their names
    is_marlin_format: Literal[False] = False
    rotation: None = None
    adapter: None = None

    @property
    def usual(self) -> Coding:
        group = max(self.group_size, 0)
        return Coding(self.bits, group, has_zeros=not self.sym, is_reordered=self.desc_act and group > 0)

    def coding(self, module: Module) -> Coding | None:
        if "qweight" not in module:
            return None
        outputs, inputs, others = module.outputs, module.inputs, self.dynamic.values()
        widths = [self.bits, *(own["bits"] for own in others if own.get("bits") in _WIDTHS)]
        bits = widths[module.expect("qweight", ["I32"], *((math.ceil(inputs * n / 32), outputs) for n in widths))]
        sizes = [self.group_size, *(own["group_size"] for own in others if isinstance(own.get("group_size"), int))]
        sizes = [size if 0 < size < inputs else 0 for size in sizes]
        counts = [math.ceil(inputs / (size or inputs)) for size in sizes]
        place = module.expect("scales", FLOAT_TYPES, *((count, outputs) for count in counts))
        module.expect("qzeros", ["I32"], (counts[place], math.ceil(outputs * bits / 32)))
        is_symmetric = self.sym and all(own.get("sym", True) for own in others)
        return Coding(bits, sizes[place], module.scale_dtype("scales"), has_zeros=not is_symmetric)

    def read(self, module: Module, coding: Coding, rows: slice, columns: slice, groups: slice) -> Coded:
        zeros = module.fields("qzeros", coding.bits, 1, groups, rows).T
        if (self.checkpoint_format or self.format) == "gptq":  # which stores one less
            zeros = zeros + 1 & (1 << coding.bits) - 1
        if not coding.has_zeros and (zeros != coding.middle).any():
            raise InputError(f"{module['qzeros']} does not agree with sym and checkpoint_format in config.json.")
        codes = module.fields("qweight", coding.bits, 0, rows, columns)
        return Coded(codes, module["scales"].read((groups, rows)).T, zeros if coding.has_zeros else None)
