"""Compiling kernels to object files, in a process of its own so that a server never carries Numba's memory.

Reads one `Signature` as JSON from each line of its input, and answers each with a line of base64.
"""

import base64
import importlib
import sys
import typing
from typing import Any

import msgspec
import numba
import numpy as np
from llvmlite import binding as llvm
from llvmlite import ir
from numba.core import types
from numba.core.types.containers import NamedTuple as NamedTupleType
from numba.extending import intrinsic

from headrace.backends.cpu.isa import target_machine
from headrace.backends.cpu.kernels.pointers import I64, FixedType, PointerType
from headrace.backends.cpu.library import ELEMENTS, Signature


def compile_kernel(signature: Signature) -> bytes:
    """An object file that exports `void symbol(int64 item, int64 thread, int64 *arguments)`."""
    machine = target_machine()  # first, since it also readies LLVM for the inline assembly that Numba will see
    function = getattr(importlib.import_module(signature.module), signature.kernel.rpartition(".")[2])
    unpack = _unpacker(typing.get_type_hints(function.py_func)["a"], signature)

    @numba.cfunc(types.void(types.int64, types.int64, types.int64), error_model="numpy", _nrt=False)  # type: ignore[untyped-decorator]
    def entry(item: int, thread: int, arguments: int) -> None:
        function(item, thread, unpack(arguments))

    # With every other function private, LLVM sees that none can raise, and drops the calls into Python.
    module = llvm.parse_assembly(entry.inspect_llvm())
    for value in (*module.functions, *module.global_variables):
        if not value.is_declaration and value.name != entry.native_name:
            value.linkage = "internal"
    module.get_function(entry.native_name).name = signature.symbol
    passes = llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options(speed_level=2))
    passes.getModulePassManager().run(module, passes)
    foreign = [f.name for f in module.functions if f.name.startswith(("numba_", "NRT_", "Py"))]
    assert not foreign, f"{signature.kernel} calls into Python: {foreign}"
    return bytes(machine.emit_object(module))


def _type_of(kind: str | tuple[int, ...]) -> Any:
    if isinstance(kind, tuple):
        return FixedType(kind)
    scalars = {"int": types.int64, "float": types.float64, "none": types.none}
    return scalars[kind] if kind in scalars else PointerType(np.dtype(ELEMENTS[kind]))


def _unpacker(arguments_class: Any, signature: Signature) -> Any:
    """An intrinsic that makes the kernel's named tuple from 64-bit words, which lie in the signature's order."""
    kinds = dict(signature.arguments)
    assert set(kinds) == set(arguments_class._fields), set(kinds) ^ set(arguments_class._fields)
    field_types = [_type_of(kinds[name]) for name in arguments_class._fields]
    tuple_type = NamedTupleType(field_types, arguments_class)

    def emit(context: Any, builder: ir.IRBuilder, _: Any, args: list[ir.Value]) -> ir.Value:
        fields = []
        for name, field_type in zip(arguments_class._fields, field_types, strict=True):
            address = builder.add(args[0], I64(8 * list(kinds).index(name)))
            fields.append(builder.load(builder.inttoptr(address, context.get_value_type(field_type).as_pointer())))
        return context.make_tuple(builder, tuple_type, fields)

    return intrinsic(lambda _, address: (tuple_type(types.int64), emit))


if __name__ == "__main__":
    for line in sys.stdin:
        print(base64.b64encode(compile_kernel(msgspec.json.decode(line, type=Signature))).decode(), flush=True)
