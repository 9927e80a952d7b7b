"""Putting a step where the kernels read it: one buffer, one copy, and addresses that depend on the padded size alone.

That is what lets one CUDA graph serve every mix of spans. Attention's work is data too: a list of items for each of its
two tile heights, in which a long context is split among processors when there are too few items to fill them.
"""

import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from headrace.backends.torch.card import Card, Tiles
from headrace.backends.torch.plain import PAGE_SIZE, StepTensors
from headrace.engine.scheduler import Capacity
from headrace.engine.step import Ints, Step

# An item: where its span's pages start in the table, its first token, how many, that token's entry, the entry of the
# span's last known token, which part of the keys it takes and of how many, and its first row of partial results.
ITEM_WORDS = 8
MOST_PARTS = 64
_KEYS_PER_PART = 128  # at least; less would not repay the merging
_WAVES = 2  # blocks for each processor that make a launch full


@dataclass(frozen=True)
class Launch:
    tiles: Tiles
    tokens: int  # of one item, at most
    items: Tensor  # [most items, ITEM_WORDS]; those of no tokens are padding


@dataclass(eq=False)
class FusedStep(StepTensors):
    """Padding tokens have the slot -1 and belong to no item."""

    ancestors: Tensor
    merges: Tensor  # [tokens, 2]: a token's first row of partial results, and how many it has
    page_table: Tensor
    launches: list[Launch]
    host: dict[str, Ints]


class Stager:
    def __init__(
        self,
        capacity: Capacity,
        card: Card,
        tiles: tuple[Tiles, Tiles],
        group: int,
        kv_heads: int,
        device: torch.device,
    ) -> None:
        self._heights = [(shape, shape.rows // group) for shape in tiles]
        self._most_spans = capacity.max_running_requests
        self._full = math.ceil(_WAVES * card.processors / kv_heads)  # items
        self.partial_rows = 2 * self._full * sum(tokens for _, tokens in self._heights)
        table_words = self._most_spans * math.ceil(capacity.context_length / PAGE_SIZE)
        words = sum(self._sections(2 * capacity.step_tokens).values()) + table_words
        self._host = torch.zeros(words, dtype=torch.int32, pin_memory=device.type == "cuda")
        self._device = torch.zeros(words, dtype=torch.int32, device=device)
        self._views: dict[int, FusedStep] = {}

    def stage(self, step: Step, padded: int) -> FusedStep:
        """The previous step must be over, since its buffer is written again."""
        view = self.view(padded)
        host, tokens = view.host, len(step.tokens)
        host["fixed"][:] = 0
        host["tokens"][:tokens], host["positions"][:tokens] = step.tokens, step.positions
        host["slots"][:tokens], host["slots"][tokens:] = step.slots, -1
        host["ancestors"][: 2 * tokens] = step.ancestors.view(np.int32)
        host["page_table"][: step.page_table.size] = step.page_table.ravel()
        lengths = step.span_starts[1:] - step.span_starts[:-1]
        is_short, partial_rows = lengths <= self._heights[0][1], 0
        for name, spans, launch in zip(("short", "long"), (is_short, ~is_short), view.launches, strict=False):
            if spans.any():
                items = _cut(step, np.flatnonzero(spans), lengths, launch.tokens)
                if len(items) < self._full:
                    items, partial_rows = self._split(items, host["merges"].reshape(-1, 2), partial_rows)
                host[name][: items.size] = items.ravel()
        used = len(host["fixed"]) + step.page_table.size
        self._device[:used].copy_(self._host[:used], non_blocking=True)
        return view

    def view(self, padded: int) -> FusedStep:
        if padded not in self._views:
            sections = self._sections(padded)
            fixed = sum(sections.values())
            sizes = [*sections.values(), len(self._host) - fixed]
            names = [*sections, "page_table"]
            host = {name: part.numpy() for name, part in zip(names, self._host.split(sizes), strict=True)}
            on = dict(zip(names, self._device.split(sizes), strict=True))
            launches = [
                Launch(tiles, tokens, on[name].view(-1, ITEM_WORDS))
                for name, (tiles, tokens) in zip(("short", "long"), self._heights, strict=True)
                if sections[name]
            ]
            self._views[padded] = FusedStep(
                tokens=on["tokens"][:padded],
                positions=on["positions"][:padded],
                slots=on["slots"][:padded],
                ancestors=on["ancestors"].view(torch.int64),
                merges=on["merges"],
                page_table=on["page_table"],
                launches=launches,
                host=host | {"fixed": self._host[:fixed].numpy()},
            )
        return self._views[padded]

    def _sections(self, padded: int) -> dict[str, int]:
        """In words. Each is a multiple of 16 bytes, or Triton would compile its kernels again for the alignment."""
        (_, short), (_, long) = self._heights
        long_items = padded // long + min(padded // (short + 1), self._most_spans) if padded > short else 0
        rounded = math.ceil(padded / 4) * 4
        return {
            "ancestors": 2 * rounded,
            "merges": 2 * rounded,
            **dict.fromkeys(("tokens", "positions", "slots"), rounded),
            "short": ITEM_WORDS * max(min(padded, self._most_spans), 2 * self._full),
            "long": ITEM_WORDS * (long_items and max(long_items, 2 * self._full)),
        }

    def _split(self, items: Ints, merges: Ints, partial_rows: int) -> tuple[Ints, int]:
        """Give each item parts in proportion to its keys, making at most twice a full launch."""
        keys = (items[:, 3] + items[:, 2]).tolist()
        part_keys = max(math.ceil(sum(keys) / self._full), _KEYS_PER_PART)
        split = []
        for item, count in zip(items.tolist(), keys, strict=True):
            parts, (token, tokens) = min(math.ceil(count / part_keys), MOST_PARTS), item[1:3]
            split += [[*item[:5], part, parts, partial_rows] for part in range(parts)]
            if parts > 1:
                merges[token : token + tokens] = [(partial_rows + index * parts, parts) for index in range(tokens)]
                partial_rows += tokens * parts
        return np.array(split, np.int32), partial_rows


def _cut(step: Step, spans: np.ndarray, lengths: Ints, most: int) -> Ints:
    """Items of up to `most` tokens. A span's last has most keys, and so is listed first."""
    counts = (lengths[spans] + most - 1) // most
    ends = counts.cumsum()
    offsets = (ends.repeat(counts) - np.arange(1, ends[-1] + 1)) * most
    spans = spans.repeat(counts)
    cached, lengths = step.span_cached[spans], lengths[spans]
    items = np.zeros((len(spans), ITEM_WORDS), np.int32)
    items[:, 0] = spans * step.page_table.shape[1]
    items[:, 1] = step.span_starts[spans] + offsets
    items[:, 2] = np.minimum(lengths - offsets, most)
    items[:, 3] = cached + offsets
    items[:, 4] = cached + lengths - step.span_guesses[spans] - 1
    items[:, 6] = 1
    return items
