"""Launching Double Sparsity's kernels, for as many of a step's sparse tokens at a time as there is room to score."""

import math
from typing import Any

import torch
from torch import Tensor
from triton import cdiv, next_power_of_2

from headrace.backends.torch.card import Card, Tiles
from headrace.backends.torch.kernels import attention, sparse
from headrace.backends.torch.plain import LabelledKV
from headrace.backends.torch.staging import FusedStep
from headrace.engine.scheduler import Capacity
from headrace.models.ops import Attention
from headrace.plan.runtimes import SPARSE_SCORE_BYTES

_MOST_TOKENS = 128
_CHOSEN_PER_PART, _MOST_PARTS = 256, 16
_SCORED_KEYS, _SELECTED_KEYS = 256, 2048
_WAVES = 8  # blocks for each processor, among which the labels are shared out


class SparseAttention:
    def __init__(self, spec: Attention, capacity: Capacity, card: Card, tiles: Tiles, device: torch.device) -> None:
        """`spec` is the rank's own."""
        self._card, self._tiles, self._context = card, tiles, capacity.context_length
        affordable = SPARSE_SCORE_BYTES // (4 * spec.kv_heads * (self._context + spec.heavy_tokens))
        self._tokens = tokens = max(min(affordable, _MOST_TOKENS), 1)
        self._parts = parts = min(cdiv(spec.heavy_tokens, _CHOSEN_PER_PART), _MOST_PARTS)
        self._scores = torch.empty((tokens, spec.kv_heads, self._context), device=device)
        self._chosen = torch.empty((tokens, spec.kv_heads, spec.heavy_tokens), dtype=torch.int32, device=device)
        self._logs = torch.empty((tokens * parts, spec.query_heads), device=device)
        self._partials = torch.empty((*self._logs.shape, spec.head_dim), device=device)
        self._merges = torch.tensor([(i * parts, parts) for i in range(tokens)], dtype=torch.int32, device=device)

    def __call__(
        self, qkv: Tensor, kv: LabelledKV, step: FusedStep, spec: Attention, out: Tensor, constants: dict[str, Any]
    ) -> None:
        """Writes over the sparse tokens' rows of `out`. `constants` are shared with the dense kernel."""
        heads, labels, launch = spec.kv_heads, kv.channels.shape[1], self._card.launch
        shape = {"KV_HEADS": heads, "DIM": spec.head_dim, "LABELS": labels, **launch}
        sparse.label[(len(qkv),)](step.slots, *kv, BLOCK=next_power_of_2(heads * labels), **shape)
        # At least once, so that warm-up compiles the kernels.
        for work in step.sparse[: max(step.sparse_count, 1)].split(self._tokens):
            rows, scores = len(work) * heads, self._scores
            shares = min(math.ceil(_WAVES * self._card.processors / rows), cdiv(self._context, _SCORED_KEYS))
            sparse.score[rows, shares](
                *(work, step.positions, step.page_table, qkv, kv.labels, kv.channels, scores, self._context),
                GROUP=constants["GROUP"],
                LABEL_BLOCK=next_power_of_2(labels),
                KEYS=_SCORED_KEYS,
                **shape,
            )
            sparse.select[(rows,)](
                *(work, step.positions, step.ancestors, step.page_table, scores, self._chosen, self._context),
                *(heads, spec.heavy_tokens, _SELECTED_KEYS),
                num_warps=16,
                **launch,
            )
            sparse.attend_to_chosen[rows, self._parts](
                *(work, step.positions, qkv, kv.pool, self._chosen, self._partials, self._logs),
                HEAVY=spec.heavy_tokens,
                ROWS=self._tiles.rows,
                KEYS=self._tiles.columns,
                num_warps=self._tiles.warps,
                num_stages=self._tiles.stages,
                **constants,
            )
            sizes = spec.query_heads, spec.head_dim, constants["DIM_BLOCK"]
            merge = attention.merge[len(work), spec.query_heads]
            merge(self._merges, work, self._partials, self._logs, out, *sizes, **launch)
