"""Typed pointers for Numba. `p + n` counts elements, and `p[i]` widens narrow floats and rounds to them."""

import operator
from typing import Any, TypeAlias

import numba
import numpy as np
from llvmlite import ir
from numba.core import cgutils, types
from numba.extending import intrinsic, lower_builtin, models, overload, register_model, type_callable

from headrace.backends.cpu.isa import active_isa
from headrace.checkpoint.codes import FLOAT8, LARGEST_FLOAT8
from headrace.checkpoint.tensors import BFLOAT16

Pointer: TypeAlias = Any
Generated: TypeAlias = tuple[Any, Any]  # an intrinsic's signature, and the function that emits its IR

I8, I16, I32, I64 = (ir.IntType(bits) for bits in (8, 16, 32, 64))
F32 = ir.FloatType()
FLOAT16 = np.dtype(np.float16)

_SETTINGS = {"error_model": "numpy", "no_cpython_wrapper": True, "no_cfunc_wrapper": True, "_nrt": False}
kernel = numba.njit(**_SETTINGS)


def either(absent: Any, present: Any) -> Any:
    """Calls one of two kernels with the rest of its arguments, by whether the first is None. Only that is compiled."""

    def stub(*arguments: Any) -> Any: ...

    @overload(stub, jit_options=_SETTINGS)
    def _(*arguments):  # type: ignore[no-untyped-def]  # Numba wants the two signatures to be equal
        chosen = absent if arguments[0] == types.none else present
        return lambda *arguments: chosen(*arguments[1:])

    return stub


class PointerType(types.Type):
    def __init__(self, element: np.dtype[Any]) -> None:
        self.element = element
        self.is_narrow = element in (BFLOAT16, FLOAT16, FLOAT8)
        self.value_type = types.float32 if self.is_narrow else numba.from_dtype(element)
        super().__init__(f"Pointer({element})")


class FixedType(types.Type):
    """Its value is for intrinsics, which see it as they are compiled."""

    def __init__(self, value: tuple[int, ...]) -> None:
        self.value = value
        super().__init__(f"Fixed{value}")


@register_model(FixedType)
@register_model(PointerType)
class _PointerModel(models.PrimitiveModel):
    def __init__(self, manager: Any, pointer_type: PointerType) -> None:
        super().__init__(manager, pointer_type, I8.as_pointer())


def like(shape: ir.Type, element: ir.Type) -> ir.Type:
    """`element`, or a vector of it if `shape` is a vector."""
    return ir.VectorType(element, shape.count) if isinstance(shape, ir.VectorType) else element


def constant(of: ir.Type, value: float) -> ir.Constant:
    return ir.Constant(of, [value] * of.count if isinstance(of, ir.VectorType) else value)


def advance(builder: ir.IRBuilder, pointer: ir.Value, count: ir.Value | int, size: int = 1) -> ir.Value:
    return builder.gep(pointer, [builder.mul(I64(count) if isinstance(count, int) else count, I64(size))])


def read_floats(builder: ir.IRBuilder, pointer: ir.Value, element: np.dtype[Any], floats: ir.Type) -> ir.Value:
    if element == FLOAT8:
        codes = builder.load(builder.bitcast(pointer, like(floats, I8).as_pointer()), align=1)
        halves = like(floats, I16)
        return widen_float8(builder, builder.shl(builder.zext(codes, halves), constant(halves, 8)))
    stored = {BFLOAT16: like(floats, I16), FLOAT16: like(floats, ir.HalfType())}.get(element, floats)
    value = builder.load(builder.bitcast(pointer, stored.as_pointer()), align=element.itemsize)
    if element == BFLOAT16:
        words = like(floats, I32)
        return builder.bitcast(builder.shl(builder.zext(value, words), constant(words, 16)), floats)
    return builder.fpext(value, floats) if element == FLOAT16 else value


def widen_float8(builder: ir.IRBuilder, halves: ir.Value) -> ir.Value:
    """From the high bytes. With one more bit of exponent, FP8 is a float16 that is 256 times too small."""
    bits = builder.and_(builder.ashr(halves, constant(halves.type, 1)), constant(halves.type, 0xBF80))
    small = builder.fpext(builder.bitcast(bits, like(halves.type, ir.HalfType())), like(halves.type, F32))
    return builder.fmul(small, constant(small.type, 256.0))


def _round_to_float8(builder: ir.IRBuilder, value: ir.Value) -> ir.Value:
    """Of values within its range."""
    halves = like(value.type, I16)
    small = builder.fptrunc(builder.fmul(value, constant(value.type, 1 / 256)), like(value.type, ir.HalfType()))
    bits = builder.bitcast(small, halves)
    to_even = builder.and_(builder.lshr(bits, constant(halves, 7)), constant(halves, 1))
    size = builder.lshr(builder.add(builder.add(bits, constant(halves, 0x3F)), to_even), constant(halves, 7))
    sign = builder.and_(builder.lshr(bits, constant(halves, 8)), constant(halves, 0x80))
    return builder.trunc(builder.or_(size, sign), like(value.type, I8))


def write_floats(builder: ir.IRBuilder, pointer: ir.Value, element: np.dtype[Any], value: ir.Value) -> None:
    if element == BFLOAT16:
        value = _round_to_bfloat16(builder, value)
    elif element == FLOAT16:
        value = builder.fptrunc(value, like(value.type, ir.HalfType()))
    elif element == FLOAT8:
        value = _round_to_float8(builder, value)
    elif element == np.int8:
        value = builder.trunc(builder.fptosi(value, like(value.type, I32)), like(value.type, I8))
    builder.store(value, builder.bitcast(pointer, value.type.as_pointer()), align=element.itemsize)


def _round_to_bfloat16(builder: ir.IRBuilder, value: ir.Value) -> ir.Value:
    halves, words = like(value.type, I16), like(value.type, I32)
    if active_isa().has_bf16_dot and value.type == ir.VectorType(F32, 16):
        return builder.asm(ir.FunctionType(halves, [value.type]), "vcvtneps2bf16 $1, $0", "=v,v", [value], False)
    bits = builder.bitcast(value, words)
    to_even = builder.and_(builder.lshr(bits, constant(words, 16)), constant(words, 1))
    rounded = builder.add(builder.add(bits, constant(words, 0x7FFF)), to_even)
    return builder.trunc(builder.lshr(rounded, constant(words, 16)), halves)


def _is_indexed(pointer: Any, index: Any) -> bool:
    return isinstance(pointer, PointerType) and isinstance(index, types.Integer)


type_callable(operator.add)(lambda _: lambda p, count: p if _is_indexed(p, count) else None)
type_callable(operator.getitem)(lambda _: lambda p, index: p.value_type if _is_indexed(p, index) else None)
type_callable(operator.setitem)(lambda _: lambda p, index, value: types.void if _is_indexed(p, index) else None)


@lower_builtin(operator.add, PointerType, types.Integer)
def _add(context: Any, builder: ir.IRBuilder, signature: Any, args: list[ir.Value]) -> ir.Value:
    count = context.cast(builder, args[1], signature.args[1], types.int64)
    return advance(builder, args[0], count, signature.args[0].element.itemsize)


@lower_builtin(operator.getitem, PointerType, types.Integer)
def _read(context: Any, builder: ir.IRBuilder, signature: Any, args: list[ir.Value]) -> ir.Value:
    pointer, address = signature.args[0], _add(context, builder, signature, args)
    if pointer.is_narrow:
        return read_floats(builder, address, pointer.element, F32)
    value_type = context.get_value_type(pointer.value_type)
    if pointer.element.names:  # Numba passes a record as its address
        return builder.bitcast(address, value_type)
    return builder.load(builder.bitcast(address, value_type.as_pointer()))


@lower_builtin(operator.setitem, PointerType, types.Integer, types.Number)
def _write(context: Any, builder: ir.IRBuilder, signature: Any, args: list[ir.Value]) -> None:
    pointer, _, value_type = signature.args
    value = context.cast(builder, args[2], value_type, pointer.value_type)
    write_floats(builder, _add(context, builder, signature, args), pointer.element, value)


@intrinsic
def distance(_: Any, start: PointerType, end: PointerType) -> Generated:
    """In elements."""

    def emit(context: Any, builder: ir.IRBuilder, signature: Any, args: list[ir.Value]) -> ir.Value:
        first, last = (builder.ptrtoint(pointer, I64) for pointer in args)
        return builder.sdiv(builder.sub(last, first), I64(start.element.itemsize))

    return types.int64(start, end), emit


@intrinsic
def is_bfloat16(_: Any, pointer: PointerType) -> Generated:
    """Known when the kernel is compiled, so a branch on it costs nothing."""
    return types.boolean(pointer), lambda *_: ir.IntType(1)(pointer.element == BFLOAT16)


@intrinsic
def is_paired(_: Any, pointer: PointerType) -> Generated:
    """Whether a matrix of this type has its inputs in pairs."""
    return types.boolean(pointer), lambda *_: ir.IntType(1)(pointer.element in (BFLOAT16, FLOAT8))


@intrinsic
def pointer_like(_: Any, pointer: PointerType, address: Any) -> Generated:
    return pointer(pointer, types.int64), lambda c, builder, s, args: builder.inttoptr(args[1], I8.as_pointer())


@intrinsic
def largest(_: Any, pointer: PointerType) -> Generated:
    """A bound on values that stay finite in this element type."""
    return types.float32(pointer), lambda *_: F32(
        {FLOAT16: 65504.0, FLOAT8: LARGEST_FLOAT8}.get(pointer.element, 2.0**100)
    )


@intrinsic
def copy(_: Any, source: PointerType, target: PointerType) -> Generated:
    """One element, bit for bit."""

    def emit(context: Any, builder: ir.IRBuilder, signature: Any, args: list[ir.Value]) -> None:
        origin, destination = (builder.bitcast(p, ir.IntType(8 * source.element.itemsize).as_pointer()) for p in args)
        builder.store(builder.load(origin), destination)

    return types.void(source, source), emit


def _allocator(size: int) -> Any:
    def emit(context: Any, builder: ir.IRBuilder, signature: Any, args: list[ir.Value]) -> ir.Value:
        space = cgutils.alloca_once(builder, I8, size=size)
        space.align = 64
        return space

    return emit


@intrinsic
def line_like(_: Any, pointer: PointerType) -> Generated:
    """64 bytes on the stack, for elements of the pointer's type."""
    return pointer(pointer), _allocator(64)


def stack(element: Any, count: int) -> Any:
    """Make a function that gives a kernel `count` elements on its stack."""
    pointer = PointerType(np.dtype(element))
    return intrinsic(lambda _: (pointer(), _allocator(count * pointer.element.itemsize)))


def pointer_to(element: Any) -> Any:
    """Make a function that turns an address into a pointer."""
    signature = PointerType(np.dtype(element))(types.int64)
    return intrinsic(
        lambda _, address: (signature, lambda c, builder, s, args: builder.inttoptr(*args, I8.as_pointer()))
    )
