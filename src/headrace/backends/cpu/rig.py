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
from headrace.backends.cpu.program import Team, counter
from headrace.backends.cpu.recording import Tensor
from headrace.backends.cpu.weights import Matrix, live_bytes, load_weights
from headrace.backends.group import Group
from headrace.backends.setup import Facts, Setup, share_of_host
from headrace.engine.scheduler import Capacity
from headrace.plan.runtimes import CPU


class CpuRig:
    runtime = CPU

    def __init__(self, setup: Setup) -> None:
        self._setup = setup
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

    def load(self) -> list[int]:
        setup = self._setup
        self._weights = load_weights(setup.model.table, setup.source, setup.shard(0), setup.dtype, setup.threads)
        return [live_bytes(self._weights)]

    def build(self, capacity: Capacity) -> CpuBackend:
        return CpuBackend(self._setup, self._weights, capacity)

    def peak_bytes(self, backend: CpuBackend) -> int:
        return backend.mapped_bytes
