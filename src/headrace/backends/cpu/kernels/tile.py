"""The one tile generator behind every product of floats: attention's and adapters' too.

A tile is up to `TILE_ROWS` rows by one panel, summed in registers. Each output is one chain over its inputs in order,
whatever the tile's height, so a row's result never depends on its neighbours.
"""

from collections.abc import Callable, Iterator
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
    I16,
    I32,
    I64,
    Generated,
    Pointer,
    advance,
    constant,
    kernel,
    read_floats,
    widen_float8,
)
from headrace.backends.cpu.kernels.vectors import broadcast, multiply_add
from headrace.backends.cpu.layout import CHUNK, PANEL
from headrace.checkpoint.codes import FLOAT8
from headrace.checkpoint.tensors import BFLOAT16

ISA = active_isa()
TILE_ROWS = ISA.tile_rows
TILE = TILE_ROWS * PANEL
FLOATS, WORDS = ir.VectorType(F32, ISA.lanes), ir.VectorType(I32, ISA.lanes)
LINE_BYTES = 64


@kernel
def operand_at(row: int, column: int, width: int) -> int:
    return row // TILE_ROWS * TILE_ROWS * width + column // PANEL * TILE + row % TILE_ROWS * PANEL + column % PANEL


def tile_of(width: int, depth: int) -> Any:
    """A tile for panels of so many outputs, and chunks of so many inputs."""

    @intrinsic
    def tile(
        _: Any,
        rows: Any,
        x: Any,
        w: Any,
        offsets: Any,
        chunks: Any,
        out: Any,
        out_stride: Any,
        ahead: Any,
        ahead_offsets: Any,
        pace: Any,
    ) -> Generated:
        """out[row * out_stride + output] = the sum over `chunks` chunks of operand `x` times the panel's weights.

        Chunk c of the panel is at `w + offsets[c]`. Meanwhile the chunks at `ahead + ahead_offsets[c]` are prefetched,
        so that the caller's next weights arrive under this arithmetic. A `pace` below CHUNK scales those offsets down,
        for tiles that share the fetching of one panel.
        """

        def emit(context: Any, builder: ir.IRBuilder, signature: Any, args: list[ir.Value]) -> None:
            each_height(builder, args[0], _Generator(builder, width, depth, x.element, w.element, *args[1:]).emit)

        count = types.int64
        return types.void(count, x, w, offsets, count, out, count, ahead, ahead_offsets, count), emit

    return tile


@intrinsic
def fetch(_: Any, line: Any) -> Generated:
    return types.void(line), lambda c, builder, s, args: prefetch(builder, args[0])


def each_height(builder: ir.IRBuilder, rows: ir.Value, emit: Callable[[int], None]) -> None:
    done = builder.append_basic_block()
    heights = builder.switch(rows, done)
    for height in range(1, TILE_ROWS + 1):
        builder.position_at_end(case := builder.append_basic_block())
        heights.add_case(I64(height), case)
        emit(height)
        builder.branch(done)
    builder.position_at_end(done)


def passes(height: int, width: int, registers: int) -> Iterator[range]:
    """The first columns of each pass's vectors: as many passes across a panel as the registers make necessary."""
    across = width // ISA.lanes
    while across * height > registers:
        across //= 2
    return (range(first, first + across * ISA.lanes, ISA.lanes) for first in range(0, width, across * ISA.lanes))


def assembly(builder: ir.IRBuilder, name: str, a: ir.Value, b: ir.Value, onto: ir.Value | None = None) -> ir.Value:
    if onto is None:
        return builder.asm(ir.FunctionType(a.type, [a.type, b.type]), f"{name} $2, $1, $0", "=v,v,v", [a, b], False)
    shape = ir.FunctionType(onto.type, [onto.type, a.type, b.type])
    return builder.asm(shape, f"{name} $3, $2, $0", "=v,0,v,v", [onto, a, b], False)


def prefetch(builder: ir.IRBuilder, address: ir.Value) -> None:
    shape = ir.FunctionType(ir.VoidType(), [I8.as_pointer(), I32, I32, I32])
    function = cgutils.get_or_insert_function(builder.module, shape, "llvm.prefetch.p0")
    builder.call(function, [address, I32(0), I32(2), I32(1)])  # a read of data, into the second level


@dataclass
class _Generator:
    builder: ir.IRBuilder
    width: int
    depth: int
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

    def emit(self, height: int) -> None:
        for columns in passes(height, self.width, ISA.accumulators):
            self._emit_pass(height, columns)

    def _emit_pass(self, height: int, columns: range) -> None:
        b, x_size, w_size = self.builder, self.x_type.itemsize, self.w_type.itemsize
        sums = [[cgutils.alloca_once_value(b, constant(FLOATS, 0.0)) for _ in columns] for _ in range(height)]
        pair_bytes = 2 * self.width * w_size
        lines = pair_bytes // LINE_BYTES
        line_stride = b.udiv(b.mul(self.pace, I64(LINE_BYTES)), I64(CHUNK))
        with cgutils.for_range(b, self.chunks) as chunk:
            offset, ahead_offset = (
                b.load(b.bitcast(advance(b, table, chunk.index, 8), I64.as_pointer()))
                for table in (self.offsets, self.ahead_offsets)
            )
            w_chunk, x_chunk = advance(b, self.w, offset, w_size), advance(b, self.x, chunk.index, TILE * x_size)
            ahead = advance(b, self.ahead, b.sdiv(b.mul(ahead_offset, self.pace), I64(CHUNK)), w_size)
            with cgutils.for_range(b, I64(self.depth // 2)) as pair:
                for line in range(lines if columns.start == 0 else 0):
                    lines_so_far = b.add(b.mul(pair.index, I64(lines)), I64(line))
                    prefetch(b, advance(b, ahead, b.mul(lines_so_far, line_stride)))
                x_pair = advance(b, x_chunk, pair.index, 2 * x_size)
                w_pair = advance(b, w_chunk, pair.index, pair_bytes)
                emit_pair = self._emit_dot if self.x_type == BFLOAT16 else self._emit_multiply_adds
                emit_pair(x_pair, w_pair, columns, sums)
        for row, row_sums in enumerate(sums):
            out_row = advance(b, self.out, self.out_stride, row * 4)
            for column, total in zip(columns, row_sums, strict=True):
                b.store(b.load(total), b.bitcast(advance(b, out_row, column, 4), FLOATS.as_pointer()), align=4)

    def _emit_dot(self, x: ir.Value, w: ir.Value, columns: range, sums: list[list[ir.Value]]) -> None:
        """Two inputs, with one instruction."""
        b = self.builder
        weights = self._float8_pairs(w) if self.w_type == FLOAT8 else [self._pairs(w, column) for column in columns]
        for row, row_sums in enumerate(sums):
            inputs = broadcast(b, b.load(b.bitcast(advance(b, x, row * PANEL, 2), I32.as_pointer())), ISA.lanes)
            for weight, total in zip(weights, row_sums, strict=True):
                b.store(assembly(b, "vdpbf16ps", weight, inputs, onto=b.load(total)), total)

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
        if self.w_type == FLOAT8:
            halves = ir.VectorType(I16, ISA.lanes)
            both = b.load(b.bitcast(advance(b, w, column, 2), halves.as_pointer()), align=2)
            return widen_float8(b, both if second else b.shl(both, constant(halves, 8)))
        if self.w_type != BFLOAT16:
            return read_floats(
                b, advance(b, w, second * self.width + column, self.w_type.itemsize), self.w_type, FLOATS
            )
        pairs = self._pairs(w, column)
        bits = b.and_(pairs, constant(WORDS, -0x10000)) if second else b.shl(pairs, constant(WORDS, 16))
        return b.bitcast(bits, FLOATS)

    def _pairs(self, w: ir.Value, column: int) -> ir.Value:
        b = self.builder
        return b.load(b.bitcast(advance(b, w, column, 4), WORDS.as_pointer()), align=4)

    def _float8_pairs(self, w: ir.Value) -> list[ir.Value]:
        """A whole line as bfloat16. Each of its two bytes is looked up by the seven bits below the sign."""
        b, line = self.builder, ir.VectorType(I8, LINE_BYTES)
        codes = b.load(b.bitcast(w, line.as_pointer()), align=1)
        tables = np.arange(128, dtype=np.uint8).view(FLOAT8).astype(BFLOAT16).view(np.int8).reshape(2, LINE_BYTES, 2)
        low, high = (
            assembly(b, "vpermi2b", ir.Constant(line, first), ir.Constant(line, second), onto=codes)
            for first, second in tables.transpose(2, 0, 1).tolist()
        )
        high = b.or_(high, b.and_(codes, constant(line, -128)))
        orders = np.arange(2 * LINE_BYTES).reshape(2, 2, -1).transpose(1, 2, 0).reshape(2, -1).tolist()
        places = ir.VectorType(I32, LINE_BYTES)
        return [b.bitcast(b.shuffle_vector(low, high, ir.Constant(places, order)), WORDS) for order in orders]


_tile = tile_of(PANEL, PANEL)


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
    _tile(rows, x, w, offsets, chunks, out, out_stride, ahead, ahead_offsets, pace)
