"""The one tile generator behind every product, attention's included.

A tile is up to `TILE_ROWS` rows by one panel, summed in registers. Each output is one chain over its inputs in order,
whatever the tile's height, so a row's result never depends on its neighbours.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
from llvmlite import ir
from numba.core import cgutils, types
from numba.extending import intrinsic

from headrace.backends.cpu.isa import active_isa
from headrace.backends.cpu.kernels.pointers import (
    F32,
    I8,
    I32,
    I64,
    Generated,
    Pointer,
    PointerType,
    advance,
    constant,
    kernel,
    read_floats,
)
from headrace.backends.cpu.kernels.vectors import broadcast, multiply_add
from headrace.backends.cpu.layout import CHUNK, PANEL
from headrace.checkpoint.tensors import BFLOAT16

ISA = active_isa()
TILE_ROWS = ISA.tile_rows
TILE = TILE_ROWS * PANEL
_FLOATS, _WORDS = ir.VectorType(F32, ISA.lanes), ir.VectorType(I32, ISA.lanes)
_LINE_BYTES = 64


@kernel
def operand_at(row: int, column: int, width: int) -> int:
    return row // TILE_ROWS * TILE_ROWS * width + column // PANEL * TILE + row % TILE_ROWS * PANEL + column % PANEL


@intrinsic
def tile(
    _: Any,
    rows: Any,
    x: PointerType,
    w: PointerType,
    offsets: PointerType,
    chunks: Any,
    out: PointerType,
    out_stride: Any,
    ahead: PointerType,
    ahead_offsets: PointerType,
    pace: Any,
) -> Generated:
    """out[row * out_stride + output] = the sum over `chunks` chunks of operand `x` times the panel's weights.

    Chunk c of the panel is at `w + offsets[c]`. Meanwhile the chunks at `ahead + ahead_offsets[c]` are prefetched, so
    that the caller's next weights arrive under this arithmetic. A `pace` below CHUNK scales those offsets down, for
    tiles that share the fetching of one panel.
    """

    def emit(context: Any, builder: ir.IRBuilder, signature: Any, args: list[ir.Value]) -> None:
        generator = _Generator(builder, x.element, w.element, *args[1:])
        done = builder.append_basic_block()
        heights = builder.switch(args[0], done)
        for height in range(1, TILE_ROWS + 1):
            builder.position_at_end(case := builder.append_basic_block())
            heights.add_case(I64(height), case)
            generator.emit_tile(height)
            builder.branch(done)
        builder.position_at_end(done)

    count = types.int64
    return types.void(count, x, w, offsets, count, out, count, ahead, ahead_offsets, count), emit


@dataclass
class _Generator:
    builder: ir.IRBuilder
    x_type: np.dtype[Any]
    w_type: np.dtype[Any]
    x: ir.Value
    w: ir.Value
    offsets: ir.Value
    chunks: ir.Value
    out: ir.Value
    out_stride: ir.Value
    ahead: ir.Value
    ahead_offsets: ir.Value
    pace: ir.Value

    def emit_tile(self, height: int) -> None:
        """As many passes across the panel as the registers make necessary."""
        across = PANEL // ISA.lanes
        while across * height > ISA.accumulators:
            across //= 2
        for first in range(0, PANEL, across * ISA.lanes):
            self._emit_pass(height, range(first, first + across * ISA.lanes, ISA.lanes))

    def _emit_pass(self, height: int, columns: range) -> None:
        b, x_size, w_size = self.builder, self.x_type.itemsize, self.w_type.itemsize
        sums = [[cgutils.alloca_once_value(b, constant(_FLOATS, 0.0)) for _ in columns] for _ in range(height)]
        pair_bytes = 2 * PANEL * w_size
        lines = pair_bytes // _LINE_BYTES
        line_stride = b.udiv(b.mul(self.pace, I64(_LINE_BYTES)), I64(CHUNK))
        with cgutils.for_range(b, self.chunks) as chunk:
            offset, ahead_offset = (
                b.load(b.bitcast(advance(b, table, chunk.index, 8), I64.as_pointer()))
                for table in (self.offsets, self.ahead_offsets)
            )
            w_chunk, x_chunk = advance(b, self.w, offset, w_size), advance(b, self.x, chunk.index, TILE * x_size)
            ahead = advance(b, self.ahead, b.sdiv(b.mul(ahead_offset, self.pace), I64(CHUNK)), w_size)
            with cgutils.for_range(b, I64(PANEL // 2)) as pair:
                for line in range(lines if columns.start == 0 else 0):
                    lines_so_far = b.add(b.mul(pair.index, I64(lines)), I64(line))
                    self._prefetch(advance(b, ahead, b.mul(lines_so_far, line_stride)))
                x_pair = advance(b, x_chunk, pair.index, 2 * x_size)
                w_pair = advance(b, w_chunk, pair.index, pair_bytes)
                emit_pair = self._emit_dot if self.x_type == BFLOAT16 else self._emit_multiply_adds
                emit_pair(x_pair, w_pair, columns, sums)
        for row, row_sums in enumerate(sums):
            out_row = advance(b, self.out, self.out_stride, row * 4)
            for column, total in zip(columns, row_sums, strict=True):
                b.store(b.load(total), b.bitcast(advance(b, out_row, column, 4), _FLOATS.as_pointer()), align=4)

    def _emit_dot(self, x: ir.Value, w: ir.Value, columns: range, sums: list[list[ir.Value]]) -> None:
        """Two inputs, with one instruction."""
        b, shape = self.builder, ir.FunctionType(_FLOATS, [_FLOATS, _WORDS, _WORDS])
        weights = [self._pairs(w, column) for column in columns]
        for row, row_sums in enumerate(sums):
            inputs = broadcast(b, b.load(b.bitcast(advance(b, x, row * PANEL, 2), I32.as_pointer())), ISA.lanes)
            for weight, total in zip(weights, row_sums, strict=True):
                b.store(b.asm(shape, "vdpbf16ps $3, $2, $0", "=v,0,v,v", [b.load(total), weight, inputs], False), total)

    def _emit_multiply_adds(self, x: ir.Value, w: ir.Value, columns: range, sums: list[list[ir.Value]]) -> None:
        """Two inputs, one after the other, in float32."""
        b = self.builder
        for second in (0, 1):
            weights = [self._decode(w, column, second) for column in columns]
            for row, row_sums in enumerate(sums):
                value = read_floats(b, advance(b, x, row * PANEL + second, 4), self.x_type, F32)
                inputs = broadcast(b, value, ISA.lanes)
                for weight, total in zip(weights, row_sums, strict=True):
                    b.store(multiply_add(b, weight, inputs, b.load(total)), total)

    def _decode(self, w: ir.Value, column: int, second: int) -> ir.Value:
        b = self.builder
        if self.w_type != BFLOAT16:
            return read_floats(b, advance(b, w, second * PANEL + column, self.w_type.itemsize), self.w_type, _FLOATS)
        pairs = self._pairs(w, column)
        bits = b.and_(pairs, constant(_WORDS, -0x10000)) if second else b.shl(pairs, constant(_WORDS, 16))
        return b.bitcast(bits, _FLOATS)

    def _pairs(self, w: ir.Value, column: int) -> ir.Value:
        b = self.builder
        return b.load(b.bitcast(advance(b, w, column, 4), _WORDS.as_pointer()), align=4)

    def _prefetch(self, address: ir.Value) -> None:
        shape = ir.FunctionType(ir.VoidType(), [I8.as_pointer(), I32, I32, I32])
        prefetch = cgutils.get_or_insert_function(self.builder.module, shape, "llvm.prefetch.p0")
        self.builder.call(prefetch, [address, I32(0), I32(2), I32(1)])  # a read of data, into the second level


@kernel
def product(
    rows: int,
    x: Pointer,
    w: Pointer,
    offsets: Pointer,
    chunks: int,
    out: Pointer,
    out_stride: int,
    ahead: Pointer,
    ahead_offsets: Pointer,
    pace: int,
) -> None:
    tile(rows, x, w, offsets, chunks, out, out_stride, ahead, ahead_offsets, pace)
