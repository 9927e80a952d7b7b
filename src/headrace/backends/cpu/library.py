"""Machine code for kernels: from the disk if it is there and sound, else from the compiler.

A file's name covers everything that its code depends on, and its first bytes are a digest of the rest, so a stale
or damaged one is never run.
"""

import base64
import hashlib
import logging
import os
import subprocess
import sys
import threading
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path

import msgspec
import numpy as np
from llvmlite import __version__ as llvmlite_version
from llvmlite import binding as llvm

from headrace.backends.cpu.isa import OVERRIDE, active_isa, target_machine
from headrace.backends.cpu.layout import ADAPTER, GROUP, PIECE, SWEEP
from headrace.checkpoint.codes import FLOAT8
from headrace.checkpoint.tensors import BFLOAT16
from headrace.engine.step import DRAW, EDIT
from headrace.errors import EngineError
from headrace.host import cache_folder, write_whole
from headrace.terminal import progress_bar

log = logging.getLogger(__name__)

ELEMENTS = {
    **{"draw": DRAW, "edit": EDIT, "sweep": SWEEP, "piece": PIECE, "group": GROUP, "adapter": ADAPTER},
    **{"bfloat16": BFLOAT16, "float8": FLOAT8},
    **{name: np.dtype(name) for name in ("float16", "float32", "int8", "uint8", "int32", "int64", "uint64")},
}
_MOST_COMPILERS = 4  # each takes about 300 MB

_addresses: dict["Signature", int] = {}
_lock = threading.Lock()


class Signature(msgspec.Struct, frozen=True):
    kernel: str  # module.function, among the back end's kernels unless it names its package
    # Names, each with "int", "float", "none", an array's key in ELEMENTS, or numbers that are compiled in.
    arguments: tuple[tuple[str, str | tuple[int, ...]], ...]

    @property
    def module(self) -> str:
        name = self.kernel.rpartition(".")[0]
        return name if "." in name else f"headrace.backends.cpu.kernels.{name}"

    @property
    def symbol(self) -> str:
        return f"{self.kernel.replace('.', '_')}_{hashlib.sha256(_toolchain() + repr(self).encode()).hexdigest()[:24]}"


def link(signatures: Iterable[Signature], cores: int) -> dict[Signature, int]:
    """The address of each kernel."""
    with _lock:
        code = {signature: _read(signature) for signature in set(signatures) - _addresses.keys()}
        if missing := sorted((signature for signature, found in code.items() if not found), key=repr):
            code |= _compile(missing, min(cores, _MOST_COMPILERS, len(missing)))
        for signature, machine_code in code.items():
            _loader().add_object_file(llvm.ObjectFileRef.from_data(machine_code))
            _loader().finalize_object()
            _addresses[signature] = _loader().get_function_address(signature.symbol)
        return dict(_addresses)


@cache
def _loader() -> llvm.ExecutionEngine:
    return llvm.create_mcjit_compiler(llvm.parse_assembly(""), target_machine())


@cache
def _toolchain() -> bytes:
    here = Path(__file__).parent
    sources = [*sorted(here.glob("kernels/*.py")), here / "layout.py", here / "compiler.py", here / "isa.py"]
    sources += [here.parent.parent / "drafts" / name for name in ("kernels.py", "layout.py")]
    sources.append(here.parent.parent / "models" / "sparsity.py")
    facts = llvmlite_version, llvm.get_process_triple(), active_isa(), ELEMENTS
    return hashlib.sha256(b"".join(source.read_bytes() for source in sources) + repr(facts).encode()).digest()


def _path(signature: Signature) -> Path:
    return cache_folder() / "kernels" / f"{signature.symbol}.bin"


def _digest(signature: Signature, machine_code: bytes) -> bytes:
    return hashlib.sha256(signature.symbol.encode() + machine_code).digest()


def _read(signature: Signature) -> bytes | None:
    try:
        stored = _path(signature).read_bytes()
    except OSError:
        return None
    return stored[32:] if stored[:32] == _digest(signature, stored[32:]) else None


def _compile(signatures: list[Signature], processes: int) -> dict[Signature, bytes]:
    pending, code = iter(signatures), {}
    command = [sys.executable, "-P", "-m", "headrace.backends.cpu.compiler"]
    # Numba's own optimiser is skipped, since the compiler runs LLVM's afterwards for the chosen instruction set.
    environment = os.environ | {OVERRIDE: active_isa().name, "NUMBA_OPT": "0", "NUMBA_DISABLE_JIT": "0"}

    def feed_a_compiler(_: int) -> None:
        with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=environment) as compiler:
            assert compiler.stdin and compiler.stdout
            for signature in pending:
                compiler.stdin.write(msgspec.json.encode(signature) + b"\n")
                compiler.stdin.flush()
                if not (answer := compiler.stdout.readline()):
                    raise EngineError(f"The kernel {signature.kernel} did not compile; the cause is printed above.")
                code[signature] = base64.b64decode(answer)
                advance(1)

    title = f"Compiling kernels for {active_isa().name} (once)"
    with progress_bar(title, len(signatures)) as advance, ThreadPoolExecutor(processes) as pool:
        list(pool.map(feed_a_compiler, range(processes)))
    try:
        for signature, machine_code in code.items():
            write_whole(_path(signature), _digest(signature, machine_code) + machine_code)
    except OSError as error:
        log.warning("Compiled kernels cannot be kept (%s). Set HEADRACE_CACHE to a folder that can be written.", error)
    return code
