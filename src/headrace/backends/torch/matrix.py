"""A matrix on a device, and the plain way from its codes back to floats."""

import dataclasses
from typing import Any

import torch
from torch import Tensor

from headrace.models.coding import Coding


@dataclasses.dataclass(frozen=True, eq=False)
class Matrix:
    # [experts if any, outputs, inputs], or words of codes as `packed_words` lays them out.
    # A gated one has all its gates and then its up projections.
    weight: Tensor
    bias: Tensor | None = None
    coding: Coding | None = None
    coded_inputs: int = 0  # before padding
    scales: Tensor | None = None  # [experts if any, outputs, groups]
    zeros: Tensor | None = None
    order: Tensor | None = None  # [experts if any, inputs]: which input each column multiplies
    reads_all_ranks: bool = False  # whether that order reaches the other ranks' inputs
    adapters: tuple["Matrix", "Matrix"] | None = None  # the first and the second factors of all slots

    @property
    def inputs(self) -> int:
        return self.coded_inputs or self.weight.shape[-1]

    def unbiased(self) -> "Matrix":
        return self if self.bias is None else dataclasses.replace(self, bias=None)

    def __getitem__(self, index: Any) -> "Matrix":
        """An expert, or some rows of an embedding."""
        arrays = {name: getattr(self, name) for name in ("weight", "scales", "zeros", "order")}
        return dataclasses.replace(self, **{name: array[index] for name, array in arrays.items() if array is not None})

    def floats(self, dtype: torch.dtype) -> Tensor:
        if not (coding := self.coding):
            return self.weight
        assert self.scales is not None
        values = self._codes(coding).float()
        if padding := -values.shape[1] % (coding.group or 1):
            values = torch.nn.functional.pad(values, (0, padding))
        values = values.view(*self.scales.shape, -1)
        values.sub_(coding.middle if self.zeros is None else self.zeros[:, :, None]).mul_(self.scales[:, :, None])
        return values.flatten(1)[:, : self.inputs].to(dtype)

    def _codes(self, coding: Coding) -> Tensor:
        packed = self.weight.view(torch.uint8)
        if coding.bits == 8:
            return packed.view(torch.float8_e4m3fn) if coding.is_float else packed
        codes, lowest = [], 0
        planes = packed.split([packed.shape[1] * bits // coding.bits for bits in coding.planes], dim=1)
        for bits, plane in zip(coding.planes, planes, strict=True):
            fields = torch.stack([plane >> shift & (1 << bits) - 1 for shift in range(0, 8, bits)], dim=2)
            codes.append(fields.flatten(1) << lowest)
            lowest += bits
        return codes[0] if len(codes) == 1 else codes[0] | codes[1]
