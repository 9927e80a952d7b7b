"""Paged attention for prefill, decode and trees.

A row is one query head of one token. Each fixed block of absolute positions gives a row a partial result (weighted
values, top score, total weight) that depends on nothing else, and the partials are merged in order. A token's output
is therefore the same however its request was chunked, cached, drafted or shared among threads.
"""

from typing import Any, NamedTuple

import numpy as np

from headrace.backends.cpu.kernels.cache import copy_token
from headrace.backends.cpu.kernels.pointers import Pointer, distance, is_bfloat16, kernel, stack
from headrace.backends.cpu.kernels.tile import TILE_ROWS, operand_at, product
from headrace.backends.cpu.kernels.vectors import (
    LANES,
    LOG2_E,
    exp2,
    first_lane,
    fma,
    load,
    maximum,
    power_of_two,
    rough_exp2,
    splat,
    squeeze,
    store,
    top,
    total,
)
from headrace.backends.cpu.layout import BLOCK, CHUNK, PAGE_SIZE, PANEL, PARTIAL_ROWS, PARTIAL_STATS

_NO_SCORE = -1e30  # finite, so that a row that sees nothing of a block makes no NaN
_score_space = stack(np.float32, TILE_ROWS * BLOCK)
_BLOCK_PAGES = BLOCK // PAGE_SIZE
_page_lists = stack(np.int64, 2 * _BLOCK_PAGES)  # where the pages of this block are, and then those of the next


class Attend(NamedTuple):
    sweeps: Pointer
    sweep_count: Pointer
    pieces: Pointer
    piece_count: Pointer
    qkv: Pointer
    qkv_width: int
    group: int
    head_dim: int
    channels: int
    scale: float
    cap: float  # 0 for none
    temperature_length: int  # 0 for none
    window: int
    first_entry: int
    positions: Pointer
    ancestors: Pointer
    span_starts: Pointer
    span_cached: Pointer
    span_guesses: Pointer
    page_table: Pointer
    table_width: Pointer
    pool: Pointer  # at this layer
    page_stride: int
    chunk_offsets: Pointer
    out: Pointer  # operand
    out_width: int
    partials: Pointer  # [kv heads, PARTIAL_ROWS, partial]
    # Each thread's own space
    most_rows: int
    operands: Pointer  # [threads]: most_rows of queries, then a tile of weights
    results: Pointer  # [threads]: most_rows of merged partials, then a tile of one block's
    path_pages: Pointer  # [threads, 3]: the last pages as a guess sees them


@kernel
def attend(item: int, thread: int, a: Attend) -> None:
    """An item is one piece of one KV head. Heads are outermost, so a thread finds a shared prefix in its cache."""
    head, index = divmod(item, a.piece_count[0])
    piece, stride = a.pieces[index], a.channels + PARTIAL_STATS
    whole = a.sweeps[piece.first_sweep]
    queries = a.operands + thread * (a.most_rows * a.channels + TILE_ROWS * BLOCK)
    weights = queries + a.most_rows * a.channels
    merged = a.results + thread * (a.most_rows + TILE_ROWS) * stride
    for row in range(whole.tokens * a.group):
        query = a.qkv + (whole.token + row // a.group) * a.qkv_width + (head * a.group + row % a.group) * a.head_dim
        write_operand(queries, row, 0, a.channels, query, a.head_dim, 1.0)
        _clear(merged + row * stride, a.channels)

    path_pages = a.path_pages + thread * 3 * 2 * PAGE_SIZE * a.channels
    pages = _page_lists()
    for number in range(piece.first_sweep, piece.end_sweep):
        sweep = a.sweeps[number]
        first_path_page = _gather_path(a, sweep, head, path_pages)
        for block in range(sweep.first_block, sweep.end_block):
            _list_pages(a, head, number, block, pages)
            for page in range(max(first_path_page, block * _BLOCK_PAGES), (block + 1) * _BLOCK_PAGES):
                offset = (page - first_path_page) * 2 * PAGE_SIZE * a.channels
                pages[page % _BLOCK_PAGES] = distance(a.pool, path_pages) + offset
            _list_pages(a, head, number, block + 1, pages + _BLOCK_PAGES)
            row = (sweep.token - whole.token) * a.group
            end = row + sweep.tokens * a.group
            while row < end:
                height = min(TILE_ROWS - row % TILE_ROWS, end - row)
                partials = merged + a.most_rows * stride
                if piece.partial >= 0:
                    partials = a.partials + (head * PARTIAL_ROWS + piece.partial + row) * stride
                is_first = end - row == sweep.tokens * a.group
                _attend_block(a, whole.token, row, height, queries, pages, block * BLOCK, is_first, weights, partials)
                for i in range(height if piece.partial < 0 else 0):
                    _merge(merged + (row + i) * stride, partials + i * stride, a.channels)
                row += height
    for row in range(whole.tokens * a.group if piece.partial < 0 else 0):
        _finish(a, whole.token, head, row, merged + row * stride)


@kernel
def merge(item: int, thread: int, a: Attend) -> None:
    """Put together a piece whose blocks went to different threads."""
    head, index = divmod(item, a.piece_count[0])
    piece, stride = a.pieces[index], a.channels + PARTIAL_STATS
    whole = a.sweeps[piece.first_sweep]
    rows = whole.tokens * a.group
    merged = a.results + thread * (a.most_rows + TILE_ROWS) * stride
    for row in range(rows):
        _clear(merged, a.channels)
        for block in range(whole.end_block - whole.first_block):
            _merge(merged, a.partials + (head * PARTIAL_ROWS + piece.partial + block * rows + row) * stride, a.channels)
        _finish(a, whole.token, head, row, merged)


@kernel
def _attend_block(
    a: Attend,
    token: int,
    row: int,
    height: int,
    queries: Pointer,
    pages: Pointer,
    start: int,
    prefetch: bool,
    weights: Pointer,
    partials: Pointer,
) -> None:
    """The partials of a tile of rows over the block that begins at position `start`."""
    stride, panels = a.channels + PARTIAL_STATS, a.channels // PANEL
    first_page = max(a.positions[token + row // a.group] - a.window + 1 - start, 0) // PAGE_SIZE
    end_page = min(a.positions[token + (row + height - 1) // a.group] - start, BLOCK - 1) // PAGE_SIZE + 1
    if first_page >= end_page:
        for i in range(height):
            _clear(partials + i * stride, a.channels)
        return
    next_pages, pages = pages + _BLOCK_PAGES, pages + first_page
    count, start = end_page - first_page, start + first_page * PAGE_SIZE
    keys, values, offsets, scores = a.pool, a.pool + a.channels * PAGE_SIZE, a.chunk_offsets, _score_space()
    # Memory never rests: values are fetched while keys are multiplied, and the next keys while values are.
    pace = CHUNK if prefetch else 0
    for i in range(count):
        x, out = queries + operand_at(row, 0, a.channels), scores + i * PAGE_SIZE
        product(height, x, keys + pages[i], offsets, panels, out, BLOCK, values + pages[i], offsets, pace)
    stats, scale = partials + a.channels, np.float32(a.scale * LOG2_E)
    for i in range(height):
        end = a.positions[token + (row + i) // a.group] + 1 - start
        first = max(end - a.window, min(a.first_entry - start, end - 1))
        if a.cap or a.temperature_length:
            temper(a, scores + i * BLOCK, count * PAGE_SIZE, start + end - 1)
        stats[i * stride] = _mask(scores + i * BLOCK, count * PAGE_SIZE, first, end, scale)
    for i in range(height):
        stats[i * stride + 1] = _weigh(
            scores + i * BLOCK, count * PAGE_SIZE, scale, stats[i * stride], weights + i * PANEL
        )
    for panel in range(panels):
        at, out = panel * CHUNK, partials + panel * PANEL
        product(height, weights, values + at, pages, count, out, stride, keys + at, next_pages, pace)


@kernel
def _list_pages(a: Attend, head: int, number: int, block: int, pages: Pointer) -> None:
    """Where a sweep's block lies in the pool. The block past its last is the one that most likely comes next."""
    if block == a.sweeps[number].end_block:
        number = min(number + 1, a.sweep_count[0] - 1)
        block = a.sweeps[number].first_block
    sweep = a.sweeps[number]
    table, last = a.page_table + sweep.span * a.table_width[0], a.positions[sweep.token + sweep.tokens - 1] // PAGE_SIZE
    for i in range(_BLOCK_PAGES):
        pages[i] = table[min(block * _BLOCK_PAGES + i, last)] * a.page_stride + head * 2 * PAGE_SIZE * a.channels


@kernel
def temper(a: Any, scores: Pointer, count: int, position: int) -> None:
    """Cap one row's scores and then apply its temperature. They are not scaled yet, so neither is the cap."""
    factor = np.log2(position) / np.log2(a.temperature_length) if 0 < a.temperature_length < position else 1.0
    for i in range(0, count, LANES):
        store(scores + i, (squeeze(load(scores + i), a.cap / a.scale) if a.cap else load(scores + i)) * factor)


@kernel
def _mask(scores: Pointer, count: int, first: int, end: int, scale: float) -> float:
    """Hide the columns outside `first` to `end`. Returns a whole number that no scaled score exceeds."""
    for i in range(min(first, count)):
        scores[i] = -np.inf
    for i in range(max(end, 0), count):
        scores[i] = -np.inf
    low = high = splat(_NO_SCORE)
    for i in range(0, count, PANEL):
        low, high = maximum(load(scores + i), low), maximum(load(scores + i + LANES), high)
    return np.ceil(top(maximum(low, high)) * scale)


@kernel
def _weigh(scores: Pointer, count: int, scale: float, ceiling: float, weights: Pointer) -> float:
    """Write one row's unnormalised weights, and return their sum."""
    sums = splat(0)
    for i in range(0, count, PANEL):
        low, high = fma(load(scores + i), scale, -ceiling), fma(load(scores + i + LANES), scale, -ceiling)
        low, high = (rough_exp2(low), rough_exp2(high)) if is_bfloat16(weights) else (exp2(low), exp2(high))
        store(weights + i * TILE_ROWS, low)
        store(weights + i * TILE_ROWS + LANES, high)
        sums += low + high
    return total(sums)


@kernel
def _clear(partial: Pointer, channels: int) -> None:
    for i in range(0, channels, LANES):
        store(partial + i, splat(0))
    partial[channels], partial[channels + 1] = _NO_SCORE, 0


@kernel
def _merge(merged: Pointer, partial: Pointer, channels: int) -> None:
    ceiling = first_lane(maximum(merged[channels], partial[channels]))
    old_factor, new_factor = power_of_two(merged[channels] - ceiling), power_of_two(partial[channels] - ceiling)
    for i in range(0, channels, LANES):
        store(merged + i, fma(load(merged + i), old_factor, load(partial + i) * new_factor))
    merged[channels] = ceiling
    merged[channels + 1] = first_lane(fma(merged[channels + 1], old_factor, partial[channels + 1] * new_factor))


@kernel
def _finish(a: Attend, token: int, head: int, row: int, merged: Pointer) -> None:
    column = (head * a.group + row % a.group) * a.head_dim
    write_operand(a.out, token + row // a.group, column, a.out_width, merged, a.head_dim, 1 / merged[a.channels + 1])


@kernel
def write_operand(out: Pointer, row: int, column: int, width: int, x: Pointer, count: int, factor: float) -> None:
    if count % LANES == 0:
        for i in range(0, count, LANES):
            store(out + operand_at(row, column + i, width), load(x + i) * factor)
    else:
        for i in range(count):
            out[operand_at(row, column + i, width)] = x[i] * np.float32(factor)


@kernel
def _gather_path(a: Attend, sweep: Any, head: int, path_pages: Pointer) -> int:
    """Copy a guess's last pages with its ancestors moved to their positions. Returns the first page so replaced."""
    first_entry = a.span_cached[sweep.span] - a.span_starts[sweep.span]
    position, page_elements = a.positions[sweep.token], 2 * PAGE_SIZE * a.channels
    root = first_entry + a.span_starts[sweep.span + 1] - a.span_guesses[sweep.span] - 1
    if position == first_entry + sweep.token or sweep.end_block * BLOCK <= root:
        return 1 << 62
    pool, table = a.pool + head * page_elements, a.page_table + sweep.span * a.table_width[0]
    first_page = root // PAGE_SIZE
    for i in range(0, page_elements, LANES):
        store(path_pages + i, load(pool + table[first_page] * a.page_stride + i))
    position = root
    for node in range(a.span_guesses[sweep.span] + 1):
        if a.ancestors[sweep.token] >> np.uint64(node) & np.uint64(1):
            source_page, source_token = divmod(root + node, PAGE_SIZE)
            source, target = pool + table[source_page] * a.page_stride, position // PAGE_SIZE - first_page
            copy_token(source, source_token, path_pages + target * page_elements, position % PAGE_SIZE, a.channels)
            position += 1
    return first_page
