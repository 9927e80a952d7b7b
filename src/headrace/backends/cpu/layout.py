"""How data lies in memory. The host and the kernels both take it from here.

Matrix   [panels, inputs / 32, 32 x 32]: panels of 32 outputs, read straight through by a tile. Inside a chunk the order
         is [input][output], or for bfloat16 and FP8 [input pair][output][2], which a pairwise dot product wants.
         A gated matrix has 16 gates and their 16 up projections in each panel. Experts' follow one another.
Codes    An integer matrix's chunk is its planes of bits in turn, each [words][output]. A word's four bytes are four
         inputs, and their next fields the next four. Scales and zeros are [panels, groups, 32].
Adapter  Half panels of 16 outputs: for the first factor 16 ranks each, and for the second one block for each 16 ranks.
Operand  [row tiles, width / 32, tile rows, 32]: the input of a product, so that a tile's rows are one stream too.
Stats    [row tiles, width / 16, tile rows, 2] of an 8-bit operand. Block b has entry b: its scale, and as an integer
         its sum times minus the middle code.
KV page  [layer][kv head][keys, values] for 32 tokens. Keys are a panel whose outputs are the tokens. Values are one
         chunk for each 32 channels, whose inputs are the tokens. Attention therefore uses the same tiles as products.
Plain    [rows, width] in float32.

Every width is padded with zeros to a multiple of 32.
"""

import contextlib
import math
import mmap
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from headrace.backends.cpu.isa import active_isa
from headrace.checkpoint.tensors import BFLOAT16

PANEL = 32
HALF = PANEL // 2
CHUNK = PANEL * PANEL
PAGE_SIZE = PANEL
BLOCK = 8 * PAGE_SIZE  # attention takes a softmax over fixed blocks of positions, and merges the blocks in order
PIECE_ROWS = 96  # query rows (tokens x heads of a group) that share one pass over a block
PARTIAL_ROWS = 4096  # per KV head: room for the results of blocks that are computed by different threads
PARTIAL_STATS = 16  # a partial result is the weighted values, then the top score and the total weight, padded

# Some consecutive tokens of the step, against a range of one span's blocks.
SWEEP = np.dtype([(name, np.int64) for name in ("span", "token", "tokens", "first_block", "end_block")])
# Sweeps that one thread does in order; the first covers all their tokens. `partial` is where the result goes, or -1.
PIECE = np.dtype([(name, np.int64) for name in ("first_sweep", "end_sweep", "partial")])
# Some rows of one expert, from the start of a tile.
GROUP = np.dtype([(name, np.int64) for name in ("expert", "first_row", "end_row")])
# One matrix's share of the adapter in a slot: three addresses, and the half panels of its first factor.
ADAPTER = np.dtype([(name, np.int64) for name in ("down", "up", "reaches", "panels")])
# The half panels of ranks that a half panel of outputs reads, each with the next block of the second factor.
REACH = np.dtype([(name, np.int16) for name in ("first", "count")])
# One kernel call of a program. It has ceil(*rows / grain) * across items, which threads claim one at a time.
CALL = np.dtype([(name, np.int64) for name in ("function", "arguments", "rows", "grain", "across")])
# The words through which a team's threads meet. Each has a cache line to itself, as do the counters of each call.
LINE_WORDS = 16
OPEN_JOB, BUSY_HELPERS, CALLS, CALL_COUNT, COUNTERS, THREADS, TEAM_WORDS = 0, 16, 32, 33, 34, 35, 48

_HUGE_PAGE = 2 << 20


def padded(width: int) -> int:
    return math.ceil(width / PANEL) * PANEL


def operand_dtype(weights: np.dtype[Any]) -> np.dtype[Any]:
    return BFLOAT16 if weights == BFLOAT16 and active_isa().has_bf16_dot else np.dtype(np.float32)


def zeros(shape: int | tuple[int, ...], dtype: DTypeLike = np.float32) -> NDArray[Any]:
    """Aligned memory that becomes resident only when touched. A vector that starts inside it can always be read."""
    size = int(np.prod(shape)) * np.dtype(dtype).itemsize
    alignment = _HUGE_PAGE if size >= _HUGE_PAGE else mmap.PAGESIZE
    memory = mmap.mmap(-1, size + alignment + 64, mmap.MAP_PRIVATE)
    with contextlib.suppress(AttributeError, OSError):  # only some Linux kernels have them
        memory.madvise(mmap.MADV_HUGEPAGE)
    raw = np.frombuffer(memory, np.uint8)
    start = -raw.ctypes.data % alignment
    return raw[start : start + size].view(dtype).reshape(shape)


def head_elements(head_dim: int) -> int:
    """Of one KV head in one page."""
    return 2 * PAGE_SIZE * padded(head_dim)


def page_elements(layers: int, kv_heads: int, head_dim: int) -> int:
    # An odd count keeps a head's pages from all falling into the same cache sets.
    return (layers * kv_heads | 1) * head_elements(head_dim)
