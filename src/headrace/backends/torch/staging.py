"""Putting a step where the kernels read it: one buffer, one copy, and addresses that depend on the padded size alone.

That is what lets one CUDA graph serve every mix of spans. Attention's work is data too: a list of items for each of its
two tile heights, in which a long context is split among processors when there are too few items to fill them.
"""

import math
from dataclasses import dataclass

import numba
import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from headrace.backends.torch.card import Card, Tiles
from headrace.backends.torch.plain import PAGE_SIZE, StepTensors, has_adapters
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
    starts: NDArray[np.int64]  # of the sections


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
        self._card = card
        self._most_spans = capacity.max_running_requests
        self._full = math.ceil(_WAVES * card.processors / kv_heads)  # items
        self.partial_rows = 2 * self._full * sum(tokens for _, tokens in self._heights)
        table_words = self._most_spans * math.ceil(capacity.context_length / PAGE_SIZE)
        words = sum(self._sections(2 * capacity.step_tokens).values()) + table_words
        self._host = torch.zeros(words, dtype=torch.int32, pin_memory=device.type == "cuda")
        self._device = torch.zeros(words, dtype=torch.int32, device=device)
        self._words, self._item_tokens = self._host.numpy(), np.array([tokens for _, tokens in self._heights])
        self._views: dict[tuple[int, bool], FusedStep] = {}

    def stage(self, step: Step, padded: int) -> FusedStep:
        """The previous step must be over, since its buffer is written again."""
        view = self.view(padded, has_adapters(step))
        used = _lay_out(
            *(step.tokens, step.positions, step.slots, step.ancestors.view(np.int32), step.span_starts),
            *(
                step.span_cached,
                step.span_guesses,
                step.span_adapters,
                step.state_slots,
                np.ascontiguousarray(step.page_table),
            ),
            *(self._words, view.starts, self._item_tokens, self._full),
        )
        self._device[:used].copy_(self._host[:used], non_blocking=True)
        return view

    def view(self, padded: int, adapted: bool) -> FusedStep:
        if (padded, adapted) not in self._views:
            sections = self._sections(padded)
            sizes = [*sections.values(), len(self._host) - sum(sections.values())]
            names = [*sections, "page_table"]
            on = dict(zip(names, self._device.split(sizes), strict=True))
            launches = [
                Launch(self._card.lone_tiles(tiles) if padded == 1 else tiles, tokens, on[name].view(-1, ITEM_WORDS))
                for name, (tiles, tokens) in zip(("short", "long"), self._heights, strict=True)
                if sections[name]
            ]
            self._views[padded, adapted] = FusedStep(
                tokens=on["tokens"][:padded],
                positions=on["positions"][:padded],
                slots=on["slots"][:padded],
                adapters=on["adapters"][:padded] if adapted else None,
                state_slots=on["state_slots"].view(2, -1)[:, :padded],
                ancestors=on["ancestors"].view(torch.int64),
                merges=on["merges"],
                page_table=on["page_table"],
                launches=launches,
                starts=np.cumsum([0, *sections.values()]),
            )
        return self._views[padded, adapted]

    def _sections(self, padded: int) -> dict[str, int]:
        """In words, and in the order that `_lay_out` knows.

        Each is a multiple of 16 bytes, or Triton would compile its kernels again for the alignment.
        """
        (_, short), (_, long) = self._heights
        long_items = padded // long + min(padded // (short + 1), self._most_spans) if padded > short else 0
        rounded = math.ceil(padded / 4) * 4
        return {
            "ancestors": 2 * rounded,
            "merges": 2 * rounded,
            **dict.fromkeys(("tokens", "positions", "slots"), rounded),
            "short": ITEM_WORDS * max(min(padded, self._most_spans), 2 * self._full),
            "long": ITEM_WORDS * (long_items and max(long_items, 2 * self._full)),
            "adapters": rounded,
            "state_slots": 2 * rounded,
        }


@numba.njit(cache=True)
def _lay_out(
    tokens: Ints,
    positions: Ints,
    slots: Ints,
    ancestors: Ints,
    span_starts: Ints,
    span_cached: Ints,
    span_guesses: Ints,
    span_adapters: Ints,
    state_slots: Ints,
    page_table: Ints,
    words: Ints,
    starts: NDArray[np.int64],
    item_tokens: NDArray[np.int64],
    full: int,
) -> int:
    """Fill the sections, and count the words used. The device waits meanwhile, hence Numba."""
    words[: starts[-1]] = 0
    kept = (starts[8] + starts[9]) // 2
    words[starts[4] : starts[5]] = words[kept : starts[9]] = -1
    for start, values in (
        (starts[0], ancestors),
        (starts[2], tokens),
        (starts[3], positions),
        (starts[4], slots),
        (starts[8], state_slots[0]),
        (kept, state_slots[1]),
        (starts[-1], page_table.ravel()),
    ):
        for index in range(len(values)):
            words[start + index] = values[index]
    for span in range(len(span_adapters)):
        words[starts[7] + span_starts[span] : starts[7] + span_starts[span + 1]] = span_adapters[span]
    partial_rows = 0
    for kind in range(2):
        items = words[starts[5 + kind] : starts[6 + kind]].reshape(-1, ITEM_WORDS)
        count, most = 0, item_tokens[kind]
        for span in range(len(span_cached)):
            first, length, cached = span_starts[span], span_starts[span + 1] - span_starts[span], span_cached[span]
            if (length > item_tokens[0]) == kind:
                root = cached + length - span_guesses[span] - 1
                # A span's last item has most keys, and so is listed first.
                for offset in range((length - 1) // most * most, -1, -most):
                    table, size = span * page_table.shape[1], min(length - offset, most)
                    for word, value in enumerate((table, first + offset, size, cached + offset, np.int64(root), 0, 1)):
                        items[count, word] = value
                    count += 1
        if 0 < count < full:
            partial_rows = _split(items, count, full, words[starts[1] : starts[2]], partial_rows)
    return int(starts[-1] + page_table.size)


@numba.njit(cache=True)
def _split(items: Ints, count: int, full: int, merges: Ints, partial_rows: int) -> int:
    """Give each item parts in proportion to its keys, making at most twice a full launch."""
    wholes, keys, count = items[:count].copy(), 0, 0
    for whole in wholes:
        keys += whole[3] + whole[2]
    part_keys = max(math.ceil(keys / full), _KEYS_PER_PART)
    for whole in wholes:
        parts = min(math.ceil((whole[3] + whole[2]) / part_keys), MOST_PARTS)
        for part in range(parts):
            for word in range(5):
                items[count, word] = whole[word]
            items[count, 5], items[count, 6], items[count, 7] = part, parts, partial_rows
            count += 1
        for token in range(whole[1], whole[1] + whole[2] * (parts > 1)):
            merges[2 * token], merges[2 * token + 1] = partial_rows, parts
            partial_rows += parts
    return partial_rows
