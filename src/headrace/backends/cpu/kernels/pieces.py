"""Cutting a step's attention into pieces of work. The cut changes who computes a block, never its arithmetic."""

from typing import NamedTuple

from headrace.backends.cpu.kernels.pointers import Pointer, kernel
from headrace.backends.cpu.layout import BLOCK, PARTIAL_ROWS, PIECE_ROWS

_ITEMS_PER_THREAD = 4  # with fewer, threads would stand idle at the end


class Plan(NamedTuple):
    spans: Pointer
    span_starts: Pointer
    span_ends: Pointer  # of the tokens that are not left to Double Sparsity
    span_cached: Pointer
    span_guesses: Pointer
    positions: Pointer
    page_table: Pointer
    table_width: Pointer
    runs: Pointer
    run_count: Pointer
    group: int  # query heads for each KV head
    kv_heads: int
    window: int
    threads: int
    sweeps: Pointer
    sweep_count: Pointer
    pieces: Pointer
    piece_count: Pointer
    merges: Pointer  # the pieces that were split, each to be put together from its blocks
    merge_count: Pointer


@kernel
def plan(item: int, thread: int, a: Plan) -> None:
    a.sweep_count[0] = a.piece_count[0] = a.merge_count[0] = 0
    most = max(PIECE_ROWS // a.group, 1)
    span = 0
    for run in range(a.run_count[0]):
        first, end = a.runs[3 * run], a.runs[3 * run + 1]
        for other in range(span, first):
            _cut_span(a, other, most)
        span = end if _cut_run(a, first, end, a.runs[3 * run + 2] // BLOCK, most) else first
    for other in range(span, a.spans[0]):
        _cut_span(a, other, most)
    if a.threads > 1 and a.piece_count[0] * a.kv_heads < _ITEMS_PER_THREAD * a.threads:
        _split_blocks(a)


@kernel
def _root(a: Plan, span: int) -> int:
    return a.span_cached[span] + a.span_starts[span + 1] - a.span_starts[span] - a.span_guesses[span] - 1


@kernel
def _cut_run(a: Plan, span: int, end_span: int, shared_blocks: int, most: int) -> bool:
    """Says whether it did, which is not if threads would stand idle, or a window would move."""
    token, end = a.span_starts[span], a.span_starts[end_span]
    most = min(most, a.span_starts[a.spans[0]] * a.kv_heads // (_ITEMS_PER_THREAD * a.threads))
    for other in range(span, end_span):
        if most < 2 or _root(a, other) + a.span_guesses[other] >= a.window:
            return False
    while token < end:
        while a.span_starts[span + 1] <= token:
            span += 1
        _add_sharers(a, span, token, min(most, end - token), shared_blocks)
        token += most
    return True


@kernel
def _add_sharers(a: Plan, span: int, token: int, tokens: int, shared_blocks: int) -> None:
    """One piece: the shared blocks for all its tokens, each span's whole blocks for that span's, and then the rest."""
    first_sweep, end = a.sweep_count[0], token + tokens
    _add_sweep(a, span, token, tokens, 0, shared_blocks)
    while token < end:
        own_end = min(a.span_starts[span + 1], end)
        blocks = max(min(a.span_cached[span], _root(a, span)) // BLOCK, shared_blocks)
        if blocks > shared_blocks:
            _add_sweep(a, span, token, own_end - token, shared_blocks, blocks)
        for own in range(token, own_end):
            _add_sweep(a, span, own, 1, blocks, a.positions[own] // BLOCK + 1)
        span, token = span + 1, own_end
    _add_piece(a, first_sweep, -1)


@kernel
def _cut_span(a: Plan, span: int, most: int) -> None:
    token, end = a.span_starts[span], a.span_ends[span]
    to_entry = a.span_cached[span] - token
    root = _root(a, span)
    while token < end:
        # A guess off the tree's first branch is not at its own entry. It sees other keys from the root's block on.
        if token + to_entry >= root >= BLOCK and root + a.span_guesses[span] < a.window and end - token > 1:
            _add_sharers(a, span, token, min(most, end - token), root // BLOCK)
            token += most
            continue
        tokens = 1
        while tokens < min(most, end - token) and a.positions[token + tokens] == token + tokens + to_entry:
            tokens += 1
        first_block = max(a.positions[token] - a.window + 1, 0) // BLOCK
        _add_sweep(a, span, token, tokens, first_block, a.positions[token + tokens - 1] // BLOCK + 1)
        _add_piece(a, a.sweep_count[0] - 1, -1)
        token += tokens


@kernel
def _split_blocks(a: Plan) -> None:
    """A few long requests: give each of their blocks to a piece of its own, if there is room for the partials."""
    count, partial = a.piece_count[0], 0
    for i in range(count):
        whole, sweep = a.merges[i], a.sweeps[i]
        whole.first_sweep, whole.end_sweep, whole.partial = i, i + 1, partial
        partial += sweep.tokens * a.group * (sweep.end_block - sweep.first_block)
    if partial > PARTIAL_ROWS or a.sweep_count[0] > count:
        return
    a.piece_count[0], a.merge_count[0] = 0, count
    for i in range(count):
        sweep = a.sweeps[i]
        for block in range(sweep.first_block, sweep.end_block):
            _add_sweep(a, sweep.span, sweep.token, sweep.tokens, block, block + 1)
            _add_piece(
                a, a.sweep_count[0] - 1, a.merges[i].partial + (block - sweep.first_block) * sweep.tokens * a.group
            )


@kernel
def _add_sweep(a: Plan, span: int, token: int, tokens: int, first_block: int, end_block: int) -> None:
    sweep = a.sweeps[a.sweep_count[0]]
    sweep.span, sweep.token, sweep.tokens, sweep.first_block, sweep.end_block = (
        span,
        token,
        tokens,
        first_block,
        end_block,
    )
    a.sweep_count[0] += 1


@kernel
def _add_piece(a: Plan, first_sweep: int, partial: int) -> None:
    piece = a.pieces[a.piece_count[0]]
    piece.first_sweep, piece.end_sweep, piece.partial = first_sweep, a.sweep_count[0], partial
    a.piece_count[0] += 1
