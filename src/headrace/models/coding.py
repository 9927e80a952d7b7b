"""The two forms that every quantised matrix is held in, whatever its file: grouped integers, and FP8."""

import math
from collections.abc import Collection
from dataclasses import dataclass

SMALLEST_GROUP, LARGEST_GROUP = 16, 128
CODE_MULTIPLE = 32  # rows are padded to so many codes, which fill whole 32-bit words at any width


@dataclass(frozen=True)
class Coding:
    """A weight is scale * (code - zero), or scale * code where codes are floats. Groups run along the inputs."""

    bits: int  # 2 to 6, or 8
    group: int  # inputs that share a scale and a zero; 0 for a whole row
    scale_dtype: str = "float16"
    has_zeros: bool = False  # in float16; without them every zero is `middle`
    is_float: bool = False  # e4m3
    is_reordered: bool = False  # whether the inputs had to be sorted to bring each group together

    def __str__(self) -> str:
        return "fp8" if self.is_float else f"int{self.bits}"

    @property
    def middle(self) -> int:
        return 0 if self.is_float else 1 << self.bits - 1

    @property
    def planes(self) -> tuple[int, ...]:
        """Widths that divide a byte, lowest bits first. Each plane of the codes is packed by itself."""
        return tuple(width for width in (8, 4, 2, 1) if self.bits & width)

    def groups(self, inputs: int) -> int:
        return math.ceil(inputs / self.group) if self.group else 1

    def row_bytes(self, inputs: int) -> int:
        inputs += -inputs % CODE_MULTIPLE
        each_group = (4 if self.scale_dtype == "float32" else 2) + 2 * self.has_zeros
        return inputs * self.bits // 8 + self.groups(inputs) * each_group


def float8(group: int = 0) -> Coding:
    return Coding(8, group, "float32", is_float=True)


def common_coding(codings: Collection[Coding | None]) -> Coding | None:
    """The narrowest that the kernels take and that holds each of these exactly, if there is one."""
    known = [coding for coding in codings if coding]
    if len(known) < len(codings) or len({coding.is_float for coding in known}) > 1:
        return None
    group = math.gcd(*(coding.group for coding in known))
    if group and (group := math.gcd(group, LARGEST_GROUP)) < SMALLEST_GROUP * (1 + known[0].is_float):
        return None
    scale_dtypes = {coding.scale_dtype for coding in known}
    return Coding(
        max(coding.bits for coding in known),
        group,
        scale_dtypes.pop() if len(scale_dtypes) == 1 else "float32",
        any(coding.has_zeros for coding in known),
        known[0].is_float,
        any(coding.is_reordered for coding in known),
    )
