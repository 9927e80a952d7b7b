"""The instruction sets that kernels are generated for."""

import os
import platform
from dataclasses import dataclass
from functools import cache

from llvmlite import binding as llvm

from headrace.errors import InputError

OVERRIDE = "HEADRACE_CPU_ISA"
_ON_X86 = platform.machine().lower() in ("x86_64", "amd64")


@dataclass(frozen=True)
class Isa:
    name: str
    lanes: int  # float32 values in a register
    accumulators: int  # registers that a tile may sum into
    tile_rows: int
    features: tuple[str, ...]  # LLVM's names; what the CPU must have, and all that the code may use

    @property
    def has_bf16_dot(self) -> bool:
        return "avx512bf16" in self.features

    @property
    def has_vnni(self) -> bool:
        return any("vnni" in feature for feature in self.features)


_AVX2 = ("avx2", "fma", "f16c", "bmi", "bmi2")
_AVX512 = (*_AVX2, "avx512f", "avx512bw", "avx512dq", "avx512vl")
# Fastest first. `generic` is plain IR, shaped for Arm's 32 registers of 128 bits.
ISAS = (
    Isa(
        "avx512bf16",
        lanes=16,
        accumulators=24,
        tile_rows=12,
        features=(*_AVX512, "avx512vnni", "avx512vbmi", "avx512bf16"),
    ),
    Isa("avx512vnni", lanes=16, accumulators=24, tile_rows=12, features=(*_AVX512, "avx512vnni")),
    Isa("avx512", lanes=16, accumulators=24, tile_rows=12, features=_AVX512),
    Isa("avxvnni", lanes=8, accumulators=12, tile_rows=6, features=(*_AVX2, "avxvnni")),
    Isa("avx2", lanes=8, accumulators=12, tile_rows=6, features=_AVX2),
    Isa("generic", lanes=4, accumulators=24, tile_rows=6, features=_AVX2 if _ON_X86 else ()),
)


def supported_isas() -> list[Isa]:
    present = llvm.get_host_cpu_features() if _ON_X86 else {}
    return [isa for isa in ISAS if all(present.get(feature) for feature in isa.features)]


@cache
def active_isa() -> Isa:
    supported = {isa.name: isa for isa in supported_isas()}
    if not supported:
        raise InputError("This x86 CPU has no AVX2, which the kernels need. In a virtual machine, pass the host's CPU.")
    name = os.environ.get(OVERRIDE) or next(iter(supported))
    if name not in supported:
        raise InputError(f"{OVERRIDE}={name} cannot run on this CPU. Unset it, or use one of: {', '.join(supported)}.")
    return supported[name]


def target_machine() -> llvm.TargetMachine:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    llvm.initialize_native_asmparser()
    return llvm.Target.from_triple(llvm.get_process_triple()).create_target_machine(
        cpu="x86-64-v3" if _ON_X86 else "",
        features=",".join(f"+{feature}" for feature in active_isa().features),
        opt=3,
        reloc="static" if _ON_X86 else "default",
        jit=True,
    )
