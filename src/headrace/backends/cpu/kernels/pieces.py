"""Cutting a step's attention into pieces of work. The cut changes who computes a block, never its arithmetic."""

from typing import NamedTuple

from headrace.backends.cpu.kernels.pointers import Pointer, kernel
from headrace.backends.cpu.layout import BLOCK, PARTIAL_ROWS, PIECE_ROWS

_ITEMS_PER_THREAD = 4  # with fewer, threads would stand idle at the end


class Plan(NamedTuple):
    spans: Pointer
    span_starts: Pointer
    span_cached: Pointer
    positions: Pointer
    group: int  # query heads for each KV head
    kv_heads: int
    window: int
    threads: int
    pieces: Pointer
    piece_count: Pointer
    merges: Pointer  # the pieces that were split, each to be put together from its blocks
    merge_count: Pointer


@kernel
def plan(item: int, thread: int, a: Plan) -> None:
    a.piece_count[0], a.merge_count[0] = _cut(a, a.pieces), 0
    if a.threads == 1 or a.piece_count[0] * a.kv_heads >= _ITEMS_PER_THREAD * a.threads:
        return
    partial_rows = 0
    for i in range(a.piece_count[0]):
        piece = a.pieces[i]
        partial_rows += piece.tokens * a.group * (piece.end_block - piece.first_block)
    if partial_rows > PARTIAL_ROWS:
        return

    # A few long requests: give each of their blocks to a piece of its own.
    a.merge_count[0] = _cut(a, a.merges)
    count = partial = 0
    for i in range(a.merge_count[0]):
        whole = a.merges[i]
        whole.partial = partial
        for block in range(whole.first_block, whole.end_block):
            _describe(a.pieces + count, whole.span, whole.token, whole.tokens, block, block + 1, partial)
            count += 1
            partial += whole.tokens * a.group
    a.piece_count[0] = count


@kernel
def _cut(a: Plan, pieces: Pointer) -> int:
    count, most = 0, max(PIECE_ROWS // a.group, 1)
    for span in range(a.spans[0]):
        token, end = a.span_starts[span], a.span_starts[span + 1]
        to_entry = a.span_cached[span] - token
        while token < end:
            # A guess off the tree's first branch is not at its own entry. It sees other keys, so it goes alone.
            tokens = 1
            while tokens < min(most, end - token) and a.positions[token + tokens] == token + tokens + to_entry:
                tokens += 1
            first_block = max(a.positions[token] - a.window + 1, 0) // BLOCK
            _describe(
                pieces + count, span, token, tokens, first_block, a.positions[token + tokens - 1] // BLOCK + 1, -1
            )
            count += 1
            token += tokens
    return count


@kernel
def _describe(at: Pointer, span: int, token: int, tokens: int, first_block: int, end_block: int, partial: int) -> None:
    piece = at[0]
    piece.span, piece.token, piece.tokens = span, token, tokens
    piece.first_block, piece.end_block, piece.partial = first_block, end_block, partial
