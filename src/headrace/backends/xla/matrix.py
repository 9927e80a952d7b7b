"""A matrix as a program sees it, and the way from its codes back to floats, inside a kernel or outside."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from headrace.models.coding import Coding


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Matrix:
    """Codes, scales and zeros have the outputs last, since a TPU unpacks words along the other axis."""

    # [experts if any, outputs, inputs], or [experts if any, words, outputs].
    # A gated one has all its gates and then its up projections.
    weight: Any
    scales: Any = None
    zeros: Any = None
    order: Any = None  # [experts if any, inputs]: which input each code multiplies
    bias: Any = None
    adapters: Any = None  # the first and the second factors of all slots, as [ranks, inputs] and [ranks, outputs]
    coding: Coding | None = dataclasses.field(default=None, metadata={"static": True})
    reads_all_ranks: bool = dataclasses.field(default=False, metadata={"static": True})  # through its order

    @property
    def outputs(self) -> int:
        return int(self.weight.shape[-1 if self.coding else -2])

    @property
    def coded_width(self) -> int:
        assert self.coding
        return int(self.weight.shape[-2] * 32 // self.coding.bits)

    def __getitem__(self, index: Any) -> "Matrix":
        """An expert, or some columns of an embedding's codes."""
        picked: Matrix = jax.tree.map(lambda array: array[index], self)
        return picked

    def floats(self, start: int = 0, end: int | None = None) -> Array:
        """[inputs, outputs] in float32. `start` is a multiple of 32 and of the group."""
        coding, width = self.coding, self.coded_width
        assert coding
        end, codes, lowest = end or width, jnp.int32(0), 0
        for bits in coding.planes:
            first, each = width * lowest // 32, 32 // bits
            words = self.weight[first + start // each : first + end // each]
            shifts = lax.broadcasted_iota(jnp.int32, (1, each, 1), 1) * bits
            codes |= (words[:, None] >> shifts & (1 << bits) - 1).reshape(end - start, -1) << lowest
            lowest += bits

        def by_input(groups: Any) -> Array:
            own = groups[start // (coding.group or width) : coding.groups(end)].astype(jnp.float32)
            spread = jnp.broadcast_to(own[:, None], (len(own), coding.group or 1, own.shape[1]))
            return spread.reshape(-1, own.shape[1])[: end - start]

        values = _from_float8(codes) if coding.is_float else codes.astype(jnp.float32)
        return (values - (coding.middle if self.zeros is None else by_input(self.zeros))) * by_input(self.scales)


def _from_float8(codes: Array) -> Array:
    size = codes & 0x7F
    normal = lax.bitcast_convert_type((size << 20) + (120 << 23), jnp.float32)
    return jnp.where(size < 8, size.astype(jnp.float32) * 2.0**-9, normal) * jnp.where(codes > 0x7F, -1.0, 1.0)
