"""Putting a step where the kernels read it: one buffer, one copy, and addresses that depend on the padded size alone.

That is what lets one CUDA graph serve every mix of spans. Attention's work is data too: a list of items for each of its
two tile heights, in which a long context is split among processors when there are too few items to fill them. The
tokens of spans that share a prefix read it together, in items of their own.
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

# An item: where its pages start in the table; its first token and how many; that token's entry; the entry of the
# span's last known token; which part it takes of how many; its place among each token's partial results, or -1 if it
# gives the whole; the entries that it reads; and whether Double Sparsity has all its tokens.
_TABLE, _TOKEN, _TOKENS, _ENTRY, _ROOT, _PART, _PARTS, _PLACE, _START, _END, _IS_SPARSE, ITEM_WORDS = *range(11), 12
SPARSE_WORDS = 4  # the token or -1, where its pages start in the table, and the last entry that it sees plainly
MOST_PARTS = 64
_MOST_SHARING_TOKENS = 2048  # in a step; each needs two partial results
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
    sparse: Tensor  # [tokens, SPARSE_WORDS]
    launches: list[Launch]
    starts: NDArray[np.int64]  # of the sections
    sparse_count: int = 0  # at most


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
        self.partial_rows += 2 * min(capacity.step_tokens, _MOST_SHARING_TOKENS)
        self._may_be_sparse = bool(capacity.sparse_from)
        table_words = self._most_spans * math.ceil(capacity.context_length / PAGE_SIZE)
        words = sum(self._sections(2 * capacity.step_tokens).values()) + table_words
        self._host = torch.zeros(words, dtype=torch.int32, pin_memory=device.type == "cuda")
        self._device = torch.zeros(words, dtype=torch.int32, device=device)
        self._words, self._item_tokens = self._host.numpy(), np.array([tokens for _, tokens in self._heights])
        self._views: dict[tuple[int, bool], FusedStep] = {}

    def stage(self, step: Step, padded: int) -> FusedStep:
        """The previous step must be over, since its buffer is written again."""
        view = self.view(padded, has_adapters(step))
        table, dense_ends = np.ascontiguousarray(step.page_table), step.span_starts[1:]
        used = _lay_out(
            *(step.tokens, step.positions, step.slots, step.ancestors.view(np.int32), step.span_starts),
            *(step.span_adapters, step.state_slots, table, self._words, view.starts),
        )
        if self._may_be_sparse:
            sparse, dense_ends = step.sparse_tokens(), step.dense_ends()
            words, view.sparse_count = (
                self._words[view.starts[9] : view.starts[10]].reshape(-1, SPARSE_WORDS),
                len(sparse),
            )
            words[:, 0], words[: len(sparse), :3] = -1, sparse * np.array([1, table.shape[1], 1])
        spans = step.span_starts, step.span_cached, step.span_guesses, dense_ends, step.shared_runs, table.shape[1]
        _list_items(*spans, self._words, view.starts, self._item_tokens, self._full)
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
                sparse=on["sparse"].view(-1, SPARSE_WORDS)[:padded],
                launches=launches,
                starts=np.cumsum([0, *sections.values()]),
            )
        return self._views[padded, adapted]

    def _sections(self, padded: int) -> dict[str, int]:
        """In words, and in the order that `_lay_out` knows.

        Each is a multiple of 16 bytes, or Triton would compile its kernels again for the alignment.
        """
        (_, short), (_, long) = self._heights
        long_items = 2 * (padded // long) + min(padded // (short + 1), self._most_spans) if padded > short else 0
        rounded = math.ceil(padded / 4) * 4
        return {
            "ancestors": 2 * rounded,
            "merges": 2 * rounded,
            **dict.fromkeys(("tokens", "positions", "slots"), rounded),
            "short": ITEM_WORDS * max(min(padded, self._most_spans), 2 * self._full),
            "long": ITEM_WORDS * (long_items and max(long_items, 2 * self._full)),
            "adapters": rounded,
            "state_slots": 2 * rounded,
            "sparse": SPARSE_WORDS * rounded * self._may_be_sparse,
        }


@numba.njit(cache=True)
def _lay_out(
    tokens: Ints,
    positions: Ints,
    slots: Ints,
    ancestors: Ints,
    span_starts: Ints,
    span_adapters: Ints,
    state_slots: Ints,
    page_table: Ints,
    words: Ints,
    starts: NDArray[np.int64],
) -> int:
    """Fill the sections that are copies, and count the words used. The device waits meanwhile, hence Numba."""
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
    return int(starts[-1] + page_table.size)


@numba.njit(cache=True)
def _list_items(
    span_starts: Ints,
    span_cached: Ints,
    span_guesses: Ints,
    dense_ends: Ints,
    runs: Ints,
    table_width: int,
    words: Ints,
    starts: NDArray[np.int64],
    item_tokens: NDArray[np.int64],
    full: int,
) -> None:
    merges, shared = words[starts[1] : starts[2]].reshape(-1, 2), np.zeros(len(span_cached), np.int32)
    for kind in range(1, -1, -1):
        items = words[starts[5 + kind] : starts[6 + kind]].reshape(-1, ITEM_WORDS)
        count, most = (
            _list_runs(items, span_starts, runs, table_width, item_tokens, shared) if kind else 0,
            item_tokens[kind],
        )
        for span in range(len(span_cached)):
            first, length, cached = span_starts[span], span_starts[span + 1] - span_starts[span], span_cached[span]
            if (length > item_tokens[0]) == kind:
                # A span's last item has most keys, and so is listed first.
                for offset in range((length - 1) // most * most, -1, -most):
                    item, size, count = items[count], min(length - offset, most), count + 1
                    item[_TABLE], item[_TOKEN], item[_TOKENS] = span * table_width, first + offset, size
                    item[_ENTRY], item[_ROOT] = cached + offset, cached + length - span_guesses[span] - 1
                    item[_PLACE], item[_START], item[_END] = (
                        0 if shared[span] else -1,
                        shared[span],
                        cached + offset + size,
                    )
                    item[_IS_SPARSE] = first + offset >= dense_ends[span]
        _split(items, count, full, merges)
    for token in range(1, len(merges)):
        merges[token, 0] = merges[token - 1, 0] + merges[token - 1, 1]


@numba.njit(cache=True)
def _list_runs(
    items: Ints, span_starts: Ints, runs: Ints, table_width: int, item_tokens: NDArray[np.int64], shared: Ints
) -> int:
    """As far as there is room beside the spans' own items. Notes in `shared` what each span has left to them."""
    count, room, tokens_left, (short, long) = 0, len(items), _MOST_SHARING_TOKENS, item_tokens
    for span in range(len(shared) if len(runs) else 0):
        length = span_starts[span + 1] - span_starts[span]
        room -= -(-length // long) * (length > short)
    for first_span, end_span, entries in runs:
        first = span_starts[first_span]
        while span_starts[end_span] - first > min(tokens_left, (room - count) * long):
            end_span -= 1
        end = span_starts[end_span]
        if end - first > short and end_span - first_span > 1:
            shared[first_span:end_span], tokens_left = entries, tokens_left - (end - first)
            for token in range(first, end, long):
                item, count = items[count], count + 1
                item[_TABLE], item[_TOKEN], item[_TOKENS] = first_span * table_width, token, min(end - token, long)
                item[_ENTRY], item[_ROOT], item[_END] = entries - 1, entries - 1, entries
    return count


@numba.njit(cache=True)
def _split(items: Ints, count: int, full: int, merges: Ints) -> None:
    """Give each item parts in proportion to its keys, making at most twice a full launch, and count their results."""
    wholes, keys = items[:count].copy(), 0
    for whole in wholes:
        keys += whole[_END] - whole[_START]
    part_keys, count = max(math.ceil(keys / full), _KEYS_PER_PART) if count < full else keys, 0
    for whole in wholes:
        is_shared = whole[_PLACE] == 0
        whole[_PARTS] = parts = min(math.ceil((whole[_END] - whole[_START]) / part_keys), MOST_PARTS >> is_shared)
        if is_shared or parts > 1:
            whole[_PLACE] = merges[whole[_TOKEN], 1]
            for token in range(whole[_TOKEN], whole[_TOKEN] + whole[_TOKENS]):
                merges[token, 1] += parts
        for part in range(parts):
            for word in range(ITEM_WORDS):
                items[count, word] = whole[word]
            items[count, _PART], count = part, count + 1
