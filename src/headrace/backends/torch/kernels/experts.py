"""Mixtures of experts. A pair is one of a token's choices, numbered `token * CHOSEN + place`.

Nothing is sorted or copied: routing appends each pair to its expert's list, and the products gather and scatter rows.
"""

import triton
import triton.language as tl

from headrace.backends.torch.kernels.common import activate, await_inputs
from headrace.backends.torch.kernels.weights import load_tile


@triton.jit(do_not_specialize=["list_length"])
def route(
    scores: tl.tensor,
    slots: tl.tensor,
    chosen: tl.tensor,
    shares: tl.tensor,
    counts: tl.tensor | None,
    lists: tl.tensor | None,
    list_length: int,
    EXPERTS: tl.constexpr,
    BLOCK: tl.constexpr,
    FIRST_HELD: tl.constexpr,
    END_HELD: tl.constexpr,
    CHOSEN: tl.constexpr,
    CAP: tl.constexpr,  # 0 for none
    RENORMALISE: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """Each pair's expert among those that this rank holds, or -1, and its share. Padding tokens choose none."""
    token, expert = tl.program_id(0), tl.arange(0, BLOCK)
    is_token = tl.load(slots + token + tl.zeros_like(expert)) >= 0
    await_inputs(OVERLAP)
    score = tl.load(scores + token * EXPERTS + expert, expert < EXPERTS, 0.0)
    if CAP > 0:
        score = (2 * tl.sigmoid(score * (2 / CAP)) - 1) * CAP
    score = tl.where(expert < EXPERTS, score, float("-inf"))
    order = tl.where(score == score, score, 0.0)  # every place must be filled, whatever the scores
    is_ahead = (order[None, :] > order[:, None]) | (
        (order[None, :] == order[:, None]) & (expert[None, :] < expert[:, None])
    )
    place, weight = tl.sum(is_ahead.to(tl.int32), axis=1), tl.exp(score - tl.max(score))
    pair, is_chosen = token * CHOSEN + place, place < CHOSEN
    is_held = is_token & (expert >= FIRST_HELD) & (expert < END_HELD)
    tl.store(chosen + pair, tl.where(is_held, expert - FIRST_HELD, -1), is_chosen)
    tl.store(shares + pair, weight / tl.sum(tl.where(is_chosen, weight, 0.0) if RENORMALISE else weight), is_chosen)
    if counts is not None:
        index = tl.atomic_add(counts + expert - FIRST_HELD, 1, is_chosen & is_held, sem="relaxed")
        tl.store(lists + (expert - FIRST_HELD) * list_length + index, pair, is_chosen & is_held)


@triton.jit(do_not_specialize=["list_length"])
def grouped_rows(
    x: tl.tensor,
    weight: tl.tensor,
    scales: tl.tensor | None,
    zeros: tl.tensor | None,
    counts: tl.tensor,
    lists: tl.tensor,
    list_length: int,
    out: tl.tensor,
    EXPERT_BLOCK: tl.constexpr,
    PAIRS_PER_INPUT: tl.constexpr,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    BITS: tl.constexpr,
    GROUP: tl.constexpr,
    GATED: tl.constexpr,
    GELU: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """out[pair] is the pair's input times its expert's matrix. A gated tile has gates and ups in alternate columns."""
    await_inputs(OVERLAP)
    HALVES: tl.constexpr = 2 if GATED else 1
    WIDTH: tl.constexpr = COLUMNS // HALVES
    ACROSS: tl.constexpr = (OUTPUTS + WIDTH - 1) // WIDTH
    blocks = tl.cdiv(tl.load(counts + tl.arange(0, EXPERT_BLOCK)), ROWS) * ACROSS
    is_before = tl.cumsum(blocks, 0) <= tl.program_id(0)
    expert, block = tl.sum(is_before.to(tl.int32)), tl.program_id(0) - tl.sum(tl.where(is_before, blocks, 0))
    if expert == EXPERT_BLOCK:
        return
    # An expert's rows vary fastest, so that blocks that run together share weights in the cache.
    count = tl.load(counts + expert)
    row, first_output = block % tl.cdiv(count, ROWS) * ROWS + tl.arange(0, ROWS), block // tl.cdiv(count, ROWS) * WIDTH
    pair = tl.load(lists + expert * list_length + tl.minimum(row, count - 1)).to(tl.int64)
    column, depth = tl.arange(0, COLUMNS), tl.arange(0, DEPTH)
    weight_row = (expert * HALVES + column % HALVES) * OUTPUTS + tl.minimum(
        first_output + column // HALVES, OUTPUTS - 1
    )
    inputs = x + (pair // PAIRS_PER_INPUT * INPUTS)[:, None] + depth[None, :]
    sums = tl.zeros([ROWS, COLUMNS], tl.float32)
    for start in range(0, INPUTS, DEPTH):
        if INPUTS % DEPTH == 0:
            left = tl.load(inputs + start)
        else:
            left = tl.load(inputs + start, depth[None, :] < INPUTS - start, 0.0)
        right = load_tile(weight, scales, zeros, weight_row, start, INPUTS, DEPTH, BITS, GROUP, "")
        sums = tl.dot(left, tl.trans(right.to(left.dtype)), sums, input_precision="ieee")
    if GATED:
        gates, ups = sums.reshape(ROWS, WIDTH, 2).split()
        result = activate(gates, GELU) * ups
    else:
        result = sums
    output = first_output + tl.arange(0, WIDTH)[None, :]
    tl.store(out + pair[:, None] * OUTPUTS + output, result, (row < count)[:, None] & (output < OUTPUTS))


@triton.jit
def combine(
    results: tl.tensor,
    chosen: tl.tensor,
    shares: tl.tensor,
    counts: tl.tensor,
    out: tl.tensor,
    EXPERT_BLOCK: tl.constexpr,
    CHOSEN: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    ACCUMULATE: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """Sum each token's pairs, and empty the lists for the next layer."""
    await_inputs(OVERLAP)
    token, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    if token == 0:
        tl.store(counts + tl.arange(0, EXPERT_BLOCK), 0)
    total = tl.zeros([BLOCK], tl.float32)
    if ACCUMULATE:
        total += tl.load(out + token * WIDTH + column, column < WIDTH)
    for place in tl.static_range(CHOSEN):
        pair = token * CHOSEN + place
        is_held = tl.load(chosen + pair + tl.zeros_like(column)) >= 0
        total += tl.load(shares + pair) * tl.load(results + pair * WIDTH + column, is_held & (column < WIDTH), 0.0)
    tl.store(out + token * WIDTH + column, total, column < WIDTH)


@triton.jit
def one_row_down(
    x: tl.tensor,
    weight: tl.tensor,
    scales: tl.tensor | None,
    zeros: tl.tensor | None,
    chosen: tl.tensor,
    shares: tl.tensor,
    out: tl.tensor,
    CHOSEN: tl.constexpr,
    CHOSEN_BLOCK: tl.constexpr,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    TILE_OUTPUTS: tl.constexpr,
    TILE_INPUTS: tl.constexpr,
    BITS: tl.constexpr,
    GROUP: tl.constexpr,
    ACCUMULATE: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """One token's down projections and their weighted sum."""
    await_inputs(OVERLAP)
    first, place = tl.program_id(0) * TILE_OUTPUTS, tl.arange(0, CHOSEN_BLOCK)[None, :, None]
    output, column = first + tl.arange(0, TILE_OUTPUTS), tl.arange(0, TILE_INPUTS)[None, None, :]
    expert = tl.load(chosen + place, place < CHOSEN, -1).to(tl.int64)
    share = tl.load(shares + place, place < CHOSEN, 0.0)
    row = tl.ravel(tl.maximum(expert, 0) * OUTPUTS + tl.minimum(output, OUTPUTS - 1)[:, None, None])
    sums = tl.zeros([TILE_OUTPUTS, CHOSEN_BLOCK, TILE_INPUTS], tl.float32)
    for start in range(0, INPUTS, TILE_INPUTS):
        wanted = (expert >= 0) & (start + column < INPUTS)
        values = tl.load(x + place * INPUTS + start + column, wanted, 0.0) * share
        tile = load_tile(weight, scales, zeros, row, start, INPUTS, TILE_INPUTS, BITS, GROUP, "evict_first")
        sums += tile.reshape(TILE_OUTPUTS, CHOSEN_BLOCK, TILE_INPUTS) * values
    result = tl.sum(tl.sum(sums, axis=2), axis=1)
    if ACCUMULATE:
        result += tl.load(out + output, output < OUTPUTS)
    tl.store(out + output, result, output < OUTPUTS)
