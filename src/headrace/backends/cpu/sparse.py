"""Recording Double Sparsity's kernels, and the plane that they keep beside the KV pool."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from headrace.backends.cpu.inputs import StepInputs
from headrace.backends.cpu.layout import PAGE_SIZE, PANEL, padded, zeros
from headrace.backends.cpu.program import Argument, Call
from headrace.models.ops import Attention

LABEL_KERNEL = "sparse.label"
_LABEL_GRAIN = 64


@dataclass(frozen=True)
class Plane:
    """[pages][layer][kv head]: labels as [heavy channel][token], and then keys as [token][channel]."""

    data: NDArray[Any]  # from a layer's place in the first page on
    stride: int
    heavy_channels: NDArray[np.int32]  # [the heads from that layer on, labels]
    channels: int

    @classmethod
    def empty(cls, heavy_channels: NDArray[np.int32], head_dim: int, pages: int, dtype: np.dtype[Any]) -> "Plane":
        heads = heavy_channels.reshape(-1, heavy_channels.shape[-1])
        stride = (len(heads) | 1) * PAGE_SIZE * (heads.shape[1] + padded(head_dim))
        return cls(zeros(pages * stride, dtype), stride, heads, padded(head_dim))

    def from_head(self, head: int) -> "Plane":
        start = head * PAGE_SIZE * (self.heavy_channels.shape[1] + self.channels)
        return replace(self, data=self.data[start:], heavy_channels=self.heavy_channels[head:])

    def label(self, heads: int, count: NDArray[np.int64], slots: NDArray[np.int32], **pool: Argument) -> Call:
        sizes = count, _LABEL_GRAIN, heads
        return Call(LABEL_KERNEL, *sizes, rows=count, grain=_LABEL_GRAIN, slots=slots, **pool, **self.arguments)

    @property
    def arguments(self) -> dict[str, Any]:
        sizes = {"plane_stride": self.stride, "channels": self.channels, "labels": self.heavy_channels.shape[1]}
        return {"plane": self.data, "heavy_channels": self.heavy_channels} | sizes


def sparse_work(spec: Attention, step: StepInputs, threads: int) -> dict[str, Argument]:
    """The arguments of `sparse.attend` that layers share."""
    floats = zeros(
        (threads, 2 * padded(spec.head_dim) + padded(max(step.context_length, spec.heavy_tokens)) + 2 * PANEL)
    )
    chosen = zeros((threads, padded(spec.heavy_tokens) + PANEL), np.int64)
    return {
        "count": step.sparse_count,
        "tokens": step.sparse_tokens,
        "positions": step.positions,
        "ancestors": step.ancestors,
        "page_table": step.page_table,
        "table_width": step.table_width,
        "group": spec.query_heads // spec.kv_heads,
        "head_dim": spec.head_dim,
        "scale": spec.scale,
        "cap": float(spec.score_cap or 0),
        "temperature_length": spec.temperature_length or 0,
        "heavy_tokens": spec.heavy_tokens,
        "floats": floats,
        "floats_width": floats.shape[1],
        "chosen": chosen,
        "chosen_width": chosen.shape[1],
    }
