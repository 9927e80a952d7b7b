"""Cutting a step's attention into pieces of work. The cut changes who computes a block, never its arithmetic."""

from typing import NamedTuple

from headrace.backends.cpu.kernels.pointers import Pointer, kernel
from headrace.backends.cpu.layout import BLOCK, PAGE_SIZE, PARTIAL_ROWS, PIECE_ROWS

_ITEMS_PER_THREAD = 4  # with fewer, threads would stand idle at the end


class Plan(NamedTuple):
    spans: Pointer
    span_starts: Pointer
    span_cached: Pointer
    span_guesses: Pointer
    positions: Pointer
    page_table: Pointer
    table_width: Pointer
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
    most_spans = min(most, a.spans[0] * a.kv_heads // (_ITEMS_PER_THREAD * a.threads))
    span = 0
    while span < a.spans[0]:
        spans, shared_blocks = _find_sharers(a, span, min(most_spans, a.spans[0] - span))
        if spans > 1:
            _add_sharers(a, span, 1, a.span_starts[span], spans, shared_blocks)
        else:
            _cut_span(a, span, most)
        span += spans
    if a.threads > 1 and a.piece_count[0] * a.kv_heads < _ITEMS_PER_THREAD * a.threads:
        _split_blocks(a)


@kernel
def _find_sharers(a: Plan, first: int, most: int) -> tuple[int, int]:
    """How many decoding spans from `first` on begin with the same pages, and how many whole blocks those are."""
    shared, pages = 0, a.page_table + first * a.table_width[0]
    for count in range(most):
        token = a.span_starts[first + count]
        if (
            a.span_starts[first + count + 1] > token + 1
            or a.span_guesses[first + count]
            or a.positions[token] >= a.window
        ):
            return max(count, 1), shared
        own, same = pages + count * a.table_width[0], 0
        limit = min(a.positions[token], shared * BLOCK) if count else a.positions[token]
        while same < limit // PAGE_SIZE and own[same] == pages[same]:
            same += 1
        blocks = same * PAGE_SIZE // BLOCK
        if not blocks or (count > 1 and 2 * blocks < shared):  # it would cost the others more than it saves
            return max(count, 1), shared
        shared = blocks
    return max(most, 1), shared


@kernel
def _add_sharers(a: Plan, first: int, stride: int, token: int, tokens: int, shared_blocks: int) -> None:
    """One piece, which reads the shared blocks once for all its tokens: those of one span, or one of each."""
    first_sweep = a.sweep_count[0]
    _add_sweep(a, first, token, tokens, 0, shared_blocks)
    for i in range(tokens):
        _add_sweep(a, first + i * stride, token + i, 1, shared_blocks, a.positions[token + i] // BLOCK + 1)
    _add_piece(a, first_sweep, -1)


@kernel
def _cut_span(a: Plan, span: int, most: int) -> None:
    token, end = a.span_starts[span], a.span_starts[span + 1]
    to_entry = a.span_cached[span] - token
    root = to_entry + end - a.span_guesses[span] - 1
    while token < end:
        # A guess off the tree's first branch is not at its own entry. It sees other keys from the root's block on.
        if token + to_entry >= root >= BLOCK and root + a.span_guesses[span] < a.window and end - token > 1:
            _add_sharers(a, span, 0, token, min(most, end - token), root // BLOCK)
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
