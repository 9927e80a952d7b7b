"""Reading a tile of any matrix as floats, which is all that the products know of quantisation.

BITS is 0 for a matrix of floats, whose `scales` and `zeros` are None. FP8 comes as bytes, and integers as words.
"""

import triton
import triton.language as tl

from headrace.backends.torch.kernels.common import await_inputs, narrow, widen
from headrace.checkpoint.codes import LARGEST_FLOAT8
from headrace.models.coding import CODE_MULTIPLE

_CODE_MULTIPLE, _LARGEST_FLOAT8 = tl.constexpr(CODE_MULTIPLE), tl.constexpr(LARGEST_FLOAT8)


@triton.jit
def load_tile(
    weight: tl.tensor,
    scales: tl.tensor | None,
    zeros: tl.tensor | None,
    row: tl.tensor,
    start: tl.tensor,
    INPUTS: tl.constexpr,
    DEPTH: tl.constexpr,
    BITS: tl.constexpr,
    GROUP: tl.constexpr,
    EVICTION: tl.constexpr,
) -> tl.tensor:
    """[rows, DEPTH]: in float32 if the matrix is quantised. Past its inputs the values are finite, but not zero."""
    WIDTH: tl.constexpr = (INPUTS + _CODE_MULTIPLE - 1) // _CODE_MULTIPLE * _CODE_MULTIPLE
    row = row.to(tl.int64)[:, None]
    if BITS == 0:
        values = _span(weight + row * INPUTS, start, INPUTS, DEPTH, EVICTION)
    else:
        GROUPS: tl.constexpr = 1 if GROUP == 0 else (WIDTH + GROUP - 1) // GROUP
        HERE: tl.constexpr = 1 if GROUP == 0 else (DEPTH + GROUP - 1) // GROUP
        group = tl.minimum((0 if GROUP == 0 else start // GROUP) + tl.arange(0, HERE), GROUPS - 1)[None, :]
        scale = tl.load(scales + row * GROUPS + group).to(tl.float32)[:, :, None]
        if weight.dtype.element_ty == tl.int32:
            # A code goes into the top of a float's fraction, since converting an integer is eight times slower.
            raised = _raised_codes(weight + row * (WIDTH // 32 * BITS), start, WIDTH, DEPTH, BITS, EVICTION)
            zero = (
                2 ** (BITS - 1) if zeros is None else tl.load(zeros + row * GROUPS + group).to(tl.float32)[:, :, None]
            )
            values = raised.reshape(row.shape[0], HERE, DEPTH // HERE) * scale - (2**BITS + zero) * scale
        else:
            codes = widen(_span(weight + row * WIDTH, start, WIDTH, DEPTH, EVICTION), tl.float32)
            values = codes.reshape(row.shape[0], HERE, DEPTH // HERE) * scale
        values = values.reshape(row.shape[0], DEPTH)
    return values


@triton.jit
def _span(
    rows: tl.tensor, start: tl.tensor, WIDTH: tl.constexpr, DEPTH: tl.constexpr, EVICTION: tl.constexpr
) -> tl.tensor:
    column = start + tl.arange(0, DEPTH)[None, :]
    if WIDTH % DEPTH == 0:
        values = tl.load(rows + column, eviction_policy=EVICTION)
    else:
        values = tl.load(rows + column, column < WIDTH, 0.0, eviction_policy=EVICTION)
    return values


@triton.jit
def _raised_codes(
    rows: tl.tensor,
    start: tl.tensor,
    WIDTH: tl.constexpr,
    DEPTH: tl.constexpr,
    BITS: tl.constexpr,
    EVICTION: tl.constexpr,
) -> tl.tensor:
    """2**BITS + code."""
    LOW: tl.constexpr = 8 if BITS == 8 else 4 if BITS >= 4 else 2
    fraction = _plane(rows, start, WIDTH, DEPTH, LOW, EVICTION) << (23 - BITS)
    if BITS > LOW:
        fraction |= _plane(rows + WIDTH // 32 * LOW, start, WIDTH, DEPTH, BITS - LOW, EVICTION) << (23 - BITS + LOW)
    return (fraction | (127 + BITS) << 23).to(tl.float32, bitcast=True)


@triton.jit
def _plane(
    rows: tl.tensor,
    start: tl.tensor,
    WIDTH: tl.constexpr,
    DEPTH: tl.constexpr,
    BITS: tl.constexpr,
    EVICTION: tl.constexpr,
) -> tl.tensor:
    EACH: tl.constexpr = 32 // BITS
    words = _span(rows, start // DEPTH * (DEPTH // EACH), WIDTH // EACH, DEPTH // EACH, EVICTION)
    # Interleaving leaves each word's fields with the thread that loaded it, where broadcasting would spread them.
    for level in tl.static_range(5):
        if 16 >> level >= BITS:
            words = tl.interleave(words, words >> (16 >> level))
    return words & 2**BITS - 1


@triton.jit
def expand(
    weight: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor | None,
    out: tl.tensor,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    ROWS: tl.constexpr,
    DEPTH: tl.constexpr,
    BITS: tl.constexpr,
    GROUP: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """The whole matrix as floats, for a product of so many rows that cuBLAS repays the detour."""
    row, start = tl.minimum(tl.program_id(0) * ROWS + tl.arange(0, ROWS), OUTPUTS - 1), tl.program_id(1) * DEPTH
    values = load_tile(weight, scales, zeros, row, start, INPUTS, DEPTH, BITS, GROUP, "evict_first")
    column = start + tl.arange(0, DEPTH)[None, :]
    await_inputs(OVERLAP)
    tl.store(out + row.to(tl.int64)[:, None] * INPUTS + column, values, column < INPUTS)


@triton.jit
def narrow_rows(
    x: tl.tensor, out: tl.tensor, scales: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr, OVERLAP: tl.constexpr
) -> None:
    """Each row as FP8, with a scale of its own."""
    await_inputs(OVERLAP)
    column = tl.arange(0, BLOCK)
    at = tl.program_id(0).to(tl.int64) * WIDTH + column
    values = tl.load(x + at, column < WIDTH, 0.0).to(tl.float32)
    scale = tl.maximum(tl.max(tl.abs(values)), 1e-30) / _LARGEST_FLOAT8
    tl.store(scales + tl.program_id(0), scale + 0 * tl.sum(values))  # what is not a number must stay so
    tl.store(out + at, narrow(values * (1 / scale), out.dtype.element_ty), column < WIDTH)
