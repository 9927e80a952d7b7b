"""The CPU, as the opening sees it."""

import weakref
from collections.abc import Callable
from functools import partial

import numpy as np
from llvmlite import binding as llvm

from headrace.backends.cpu import layout
from headrace.backends.cpu.backend import CpuBackend
from headrace.backends.cpu.isa import active_isa
from headrace.backends.cpu.ops import CpuOps
from headrace.backends.cpu.program import Team, counter, mapped_bytes
from headrace.backends.cpu.recording import Tensor
from headrace.backends.cpu.weights import Loaded, Matrix, live_bytes, load_weights, narrow_weights
from headrace.backends.group import Group
from headrace.backends.setup import Facts, Setup, share_of_host
from headrace.engine.scheduler import Capacity
from headrace.models.weights import Table
from headrace.plan.runtimes import CPU


class CpuRig:
    runtime = CPU

    def __init__(self, setup: Setup, original: "CpuRig | None" = None) -> None:
        """`original` has the model, if this is for its 4-bit copy."""
        self._setup, self._original = setup, original
        self.facts = Facts("cpu", "cpu", f"CPU ({llvm.get_host_cpu_name()})", active_isa().name, setup.threads)

    def join(self) -> Group:
        raise AssertionError("this back end has one rank")

    def memory(self) -> tuple[int, int]:
        return share_of_host(self._setup.placement.local_count)

    def product(self, outputs: int, inputs: int, rows: int) -> Callable[[], object]:
        dtype, team = self._setup.dtype, Team(self._setup.threads)
        panels = layout.zeros((outputs // layout.PANEL, inputs, layout.PANEL), dtype)
        x = layout.zeros((rows + -rows % active_isa().tile_rows, inputs), layout.operand_dtype(dtype))
        for array in (panels, x):  # zeros would be neither in memory nor as much work
            array[:] = np.random.default_rng(0).normal(size=array.shape[1:]).astype(np.float32).astype(array.dtype)
        ops = CpuOps(dtype, team.threads)
        ops.linear(Tensor(x, inputs, counter(rows)), Matrix(panels, outputs, inputs, None))
        run = partial(team.run, *team.prepare(ops.recording.take_calls()))
        weakref.finalize(run, team.close)
        return run

    def for_draft(self, setup: Setup) -> "CpuRig":
        return CpuRig(setup, self if setup.model.shares_kv else None)

    def load(self) -> list[int]:
        setup = self._setup
        self.weights: Table[Loaded] = (
            narrow_weights(setup.model.table, self._original.weights, setup.dtype, setup.threads)
            if self._original
            else load_weights(setup.model.table, setup.source, setup.shard(0), setup.dtype, setup.threads)
        )
        return [live_bytes(self.weights)]

    def build(self, capacity: Capacity, beside: CpuBackend | None = None) -> CpuBackend:
        return CpuBackend(self._setup, self.weights, capacity, beside)

    def peak_bytes(self, backends: list[CpuBackend]) -> int:
        return mapped_bytes([call for backend in backends for call in backend.calls])
