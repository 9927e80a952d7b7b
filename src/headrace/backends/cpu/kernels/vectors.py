"""A vector of 16 float32 values for Numba.

The width is the same everywhere (LLVM splits it into as many registers as it takes), so kernels other than the tile
know nothing of the instruction set. Scalars mix freely with vectors.
"""

import math
import operator
from collections.abc import Callable
from typing import Any, TypeAlias

from llvmlite import ir
from numba.core import cgutils, types
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

from headrace.backends.cpu.isa import active_isa
from headrace.backends.cpu.kernels.pointers import (
    F32,
    I16,
    I32,
    Generated,
    PointerType,
    constant,
    kernel,
    read_floats,
    write_floats,
)

Vector: TypeAlias = Any
Emitter = Callable[..., ir.Value]

LANES = 16
LOG2_E = math.log2(math.e)
_FLOATS, _WORDS = ir.VectorType(F32, LANES), ir.VectorType(I32, LANES)


class _VectorType(types.Type):
    pass


_vector = _VectorType("Vector")


@register_model(_VectorType)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector_type: _VectorType) -> None:
        super().__init__(manager, vector_type, _FLOATS)


def broadcast(builder: ir.IRBuilder, scalar: ir.Value, lanes: int) -> ir.Value:
    empty = ir.Constant(ir.VectorType(scalar.type, lanes), ir.Undefined)
    first = builder.insert_element(empty, scalar, I32(0))
    return builder.shuffle_vector(first, empty, constant(ir.VectorType(I32, lanes), 0))


def multiply_add(builder: ir.IRBuilder, a: ir.Value, b: ir.Value, c: ir.Value) -> ir.Value:
    shape = ir.FunctionType(a.type, [a.type] * 3)
    return builder.call(
        cgutils.get_or_insert_function(builder.module, shape, f"llvm.fma.v{a.type.count}f32"), [a, b, c]
    )


def _lanewise(emit: Emitter) -> Emitter:
    """Wrap `emit` so that it is given vectors, whatever mix of vectors and scalars the caller had."""

    def generate(context: Any, builder: ir.IRBuilder, signature: Any, args: list[ir.Value]) -> ir.Value:
        vectors = (
            arg if kind == _vector else broadcast(builder, context.cast(builder, arg, kind, types.float32), LANES)
            for arg, kind in zip(args, signature.args, strict=True)
        )
        return emit(builder, *vectors)

    return generate


def _unary(emit: Emitter, result: Any = _vector) -> Any:
    return intrinsic(lambda _, a: (result(a), _lanewise(emit)))


def _binary(emit: Emitter, result: Any = _vector) -> Any:
    return intrinsic(lambda _, a, b: (result(a, b), _lanewise(emit)))


def _ternary(emit: Emitter) -> Any:
    return intrinsic(lambda _, a, b, c: (_vector(a, b, c), _lanewise(emit)))


def _define_operator(function: Any, in_place: Any, emit: Emitter) -> None:
    for spelling in (function, in_place):
        type_callable(spelling)(lambda _: lambda a, b: _vector if _vector in (a, b) else None)
        for operands in ((_VectorType, _VectorType), (_VectorType, types.Number), (types.Number, _VectorType)):
            lower_builtin(spelling, *operands)(_lanewise(emit))


_define_operator(operator.add, operator.iadd, ir.IRBuilder.fadd)
_define_operator(operator.sub, operator.isub, ir.IRBuilder.fsub)
_define_operator(operator.mul, operator.imul, ir.IRBuilder.fmul)
_define_operator(operator.truediv, operator.itruediv, ir.IRBuilder.fdiv)


def _choose(comparison: str) -> Emitter:
    return lambda builder, a, b: builder.select(builder.fcmp_ordered(comparison, a, b), a, b)


def _reduce(combine: Emitter) -> Emitter:
    def emit(builder: ir.IRBuilder, value: ir.Value) -> ir.Value:
        for gap in (8, 4, 2, 1):
            partners = ir.Constant(_WORDS, [lane ^ gap for lane in range(LANES)])
            value = combine(builder, value, builder.shuffle_vector(value, value, partners))
        return builder.extract_element(value, I32(0))

    return emit


def _emit_any_above(builder: ir.IRBuilder, a: ir.Value, b: ir.Value) -> ir.Value:
    return builder.icmp_unsigned("!=", builder.bitcast(builder.fcmp_ordered(">", a, b), I16), I16(0))


def _emit_keep(builder: ir.IRBuilder, value: ir.Value, key: ir.Value, bound: ir.Value) -> ir.Value:
    return builder.select(builder.fcmp_ordered(">=", key, bound), value, constant(_FLOATS, 0.0))


def _emit_exponent(builder: ir.IRBuilder, value: ir.Value) -> ir.Value:
    return builder.bitcast(builder.shl(builder.bitcast(value, _WORDS), constant(_WORDS, 23)), _FLOATS)


splat = _unary(lambda builder, a: a)
fma = _ternary(multiply_add)
maximum = _binary(_choose(">"))  # where either is NaN, these two give the second
minimum = _binary(_choose("<"))
total = _unary(_reduce(ir.IRBuilder.fadd), types.float32)
top = _unary(_reduce(_choose(">")), types.float32)
first_lane = _unary(lambda builder, a: builder.extract_element(a, I32(0)), types.float32)
any_above = _binary(_emit_any_above, types.boolean)
keep_at_least = _ternary(_emit_keep)  # (value, key, bound): value where key >= bound, else 0
_low_bits_as_exponent = _unary(_emit_exponent)


@intrinsic
def keep_by_bits(_: Any, value: Any, bits: Any) -> Generated:
    """Each lane whose bit is set, and minus infinity in the others."""

    def emit(context: Any, builder: ir.IRBuilder, signature: Any, args: list[ir.Value]) -> ir.Value:
        lanes = builder.bitcast(builder.trunc(args[1], I16), ir.VectorType(ir.IntType(1), LANES))
        return builder.select(lanes, args[0], constant(_FLOATS, -math.inf))

    return _vector(_vector, types.int64), emit


@intrinsic
def load(_: Any, pointer: PointerType) -> Generated:
    return _vector(pointer), lambda c, builder, s, args: read_floats(builder, args[0], pointer.element, _FLOATS)


@intrinsic
def store(_: Any, pointer: PointerType, value: Any) -> Generated:
    signature = types.void(pointer, _vector)
    return signature, lambda c, builder, s, args: write_floats(builder, args[0], pointer.element, args[1])


# Adding this rounds a float32 to an integer, and leaves that integer's biased exponent in the low bits.
_ROUNDER = 1.5 * 2**23 + 127


@kernel
def nearest(x: Vector) -> Vector:
    """The nearest whole number, up to about 2**22."""
    return x + _ROUNDER - _ROUNDER


@kernel
def power_of_two(whole: Vector) -> Vector:
    """Exact for whole numbers up to 127, and 0 from -127 down."""
    return _low_bits_as_exponent(maximum(-127.0, whole) + _ROUNDER)


@kernel
def exp2(x: Vector) -> Vector:
    """2**x for x up to 127, within 2e-7. It is exactly 1 at 0, and exactly 0 from -127 down."""
    x = maximum(-127.0, x)
    shifted = x + _ROUNDER
    f = x - (shifted - _ROUNDER)
    series = fma(
        fma(fma(fma(fma(0.00132647269, f, 0.00967151266), f, 0.0555073374), f, 0.240222421), f, 0.693146978), f, 1.0
    )
    return series * _low_bits_as_exponent(shifted)


def _assembly(text: str) -> Emitter:
    def emit(builder: ir.IRBuilder, *args: ir.Value) -> ir.Value:
        return builder.asm(ir.FunctionType(_FLOATS, [_FLOATS] * len(args)), text, "=v" + ",v" * len(args), args, False)

    return emit


_fraction = _unary(_assembly("vreduceps $$9, $1, $0"))  # x - floor(x), and 0 for an infinity
_scale_by_floor = _binary(_assembly("vscalefps $2, $1, $0"))  # a * 2**floor(b)


@kernel
def _avx512_exp2(x: Vector) -> Vector:
    f = _fraction(x)
    return _scale_by_floor(fma(fma(fma(0.077067044, f, 0.22764499), f, 0.69511679), f, 1.0), x)


# Within 1e-4, in half the instructions, where the result is about to be rounded to bfloat16 anyway.
rough_exp2 = _avx512_exp2 if active_isa().has_bf16_dot else exp2


@kernel
def sigmoid(x: Vector) -> Vector:
    return 1.0 / (1.0 + exp2(minimum(126.0, x * -LOG2_E)))


@kernel
def squeeze(x: Vector, cap: float) -> Vector:
    """cap * tanh(x / cap)"""
    return fma(sigmoid(x * (2 / cap)), 2 * cap, -cap)
