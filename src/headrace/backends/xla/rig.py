"""A mesh of JAX's devices, as the opening sees it."""

import contextlib
import copy
import dataclasses
import os
from collections.abc import Callable
from functools import cached_property, partial
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from headrace.backends.group import Group
from headrace.backends.setup import Facts, Setup, share_of_host
from headrace.backends.xla.backend import XlaBackend
from headrace.backends.xla.compiling import compile_all, keep_programs_on_disk
from headrace.backends.xla.group import XlaGroup
from headrace.backends.xla.ops import Kernels
from headrace.backends.xla.pallas import Pallas
from headrace.backends.xla.portable import Portable, product
from headrace.backends.xla.programs import Programs
from headrace.backends.xla.weights import AXIS, bytes_per_device, load_weights
from headrace.engine.scheduler import Capacity
from headrace.errors import InputError
from headrace.models.weights import Weight
from headrace.plan.runtimes import XLA, XLA_ON_CPU
from headrace.plan.trials import Trials

_CHIP_BOUNDS = {1: "1,1,1", 2: "1,2,1", 4: "2,2,1"}


class XlaRig:
    def __init__(self, setup: Setup, device: str) -> None:
        options = setup.options
        if device not in ("cpu", "cuda", "tpu"):
            raise InputError(f"--backend xla cannot use --device {device}. Use tpu, cuda or cpu.")
        self._setup, self._device, self._on_cpu = setup, device, device == "cpu"
        self._count = options.tp_size // options.nnodes
        # Simulated devices have one process between them.
        simulated = dataclasses.replace(
            XLA_ON_CPU, sharers=self._count, reserve_bytes=XLA_ON_CPU.reserve_bytes // self._count
        )
        self.runtime = simulated if self._on_cpu else XLA
        self._kernels: Kernels = Portable(pages_at_once=8 if self._on_cpu else 128)
        if options.kernels == "pallas" or (options.kernels == "auto" and device == "tpu"):
            self._kernels = Pallas(interpret=device != "tpu")
        self._configure(options.base_gpu_id + setup.placement.local_index * self._count)

    @cached_property
    def facts(self) -> Facts:
        name, graphs = self._mesh.local_devices[0].device_kind, not self._setup.options.disable_cuda_graph
        return Facts(
            "xla", self._device, name, self._kernels.name, self._setup.threads, graphs and self._device == "cuda"
        )

    def join(self) -> Group:
        return XlaGroup(self._setup.placement, self._on_cpu)

    def memory(self) -> tuple[int, int]:
        if self._on_cpu:
            total, free = share_of_host(self._setup.placement.local_count * self._count)
            # Shapes follow from this. Rounded, they stay the same between starts, so programs are found again.
            return total, free - free % (1 << max(free.bit_length() - 4, 0))
        sizes = [device.memory_stats() for device in self._mesh.local_devices]
        return min(s["bytes_limit"] for s in sizes), min(s["bytes_limit"] - s["bytes_in_use"] for s in sizes)

    def product(self, outputs: int, inputs: int, rows: int) -> Callable[[], object]:
        row = np.random.default_rng(0).normal(size=inputs).astype(np.float32).astype(self._setup.dtype)
        x, weight = (jax.device_put(np.tile(row, (n, 1)), self._mesh.local_devices[0]) for n in (rows, outputs))
        multiply = jax.jit(product)
        return lambda: multiply(x, weight).block_until_ready()

    def for_draft(self, setup: Setup) -> "XlaRig":
        rig = copy.copy(self)
        rig._setup = setup
        return rig

    def load(self) -> list[int]:
        setup = self._setup
        loaded = load_weights(
            setup.model.table,
            setup.source,
            setup.shard(0),
            setup.dtype,
            self._mesh,
            self._kernels.indexed_dtype(setup.dtype),
            setup.threads,
        )
        self.weights = setup.model.table.map(dict(zip(setup.model.table.distinct(), loaded, strict=True)).__getitem__)
        return bytes_per_device(loaded, self._mesh)

    def build(self, capacity: Capacity, beside: XlaBackend | None = None) -> XlaBackend:
        setup, step_tokens = self._setup, capacity.step_tokens
        features = setup.options.has_8_bit_kv, setup.adapter_room
        programs = Programs(setup.model, setup.shard(0), setup.dtype, capacity, self._mesh, self._kernels, *features)
        tokens = token_sizes(step_tokens, self._kernels, self._on_cpu)
        most_rows = min(capacity.logit_rows, step_tokens)
        rows = [*(size for size in (1, 8, 64) if 2 * size <= most_rows), most_rows]
        settings = {"xla_gpu_enable_command_buffer": ""} if setup.options.disable_cuda_graph else {}
        weights: dict[Weight, Any] = {}
        self.weights.zip(setup.model.whole_table, lambda loaded, weight: weights.setdefault(weight, loaded))
        compiler = partial(compile_all, threads=setup.threads, options=settings)
        backend = XlaBackend(
            programs, [weights[w] for w in setup.model.whole_table.distinct()], tokens, rows, compiler, beside
        )
        trials = Trials(backend, capacity, setup.model.config.logit_count)
        for size in [] if self._on_cpu else tokens:  # a program's first run loads it onto the device
            trials.run(trials.prompts(min(size, step_tokens), 512, logit_rows=min(size, most_rows)), top_logprobs=1)
        return backend

    def peak_bytes(self, backends: list[XlaBackend]) -> int:
        arrays = {id(array): array for backend in backends for array in jax.tree.leaves(backend.arrays)}
        return max(bytes_per_device(arrays, self._mesh)) + sum(backend.working_bytes for backend in backends)

    def _configure(self, first: int) -> None:
        """JAX reads these as it starts, so in a process where it has, the devices that it made are used."""
        keep_programs_on_disk()
        os.environ["PJRT_NPROC"] = str(self._setup.threads)
        os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
        os.environ.setdefault("XLA_PYTHON_CLIENT_MEM_FRACTION", "0.95")
        # Left to itself JAX would take every accelerator, and ask a cloud's metadata server about TPUs.
        jax.config.update("jax_platforms", "cpu" if self._on_cpu else f"{self._device},cpu")
        if self._on_cpu:
            with contextlib.suppress(RuntimeError):
                jax.config.update("jax_num_cpu_devices", max(self._count, jax.config.jax_num_cpu_devices))  # type: ignore[attr-defined]
        elif self._device == "cuda":
            jax.config.update("jax_cuda_visible_devices", ",".join(map(str, range(first, first + self._count))))
        elif first or self._setup.options.dp_size > 1:
            if self._count not in _CHIP_BOUNDS:
                raise InputError("A part of a TPU host has 1, 2 or 4 chips. Use one of those for --tp-size.")
            os.environ["TPU_VISIBLE_CHIPS"] = ",".join(map(str, range(first, first + self._count)))
            os.environ |= {"TPU_CHIPS_PER_PROCESS_BOUNDS": _CHIP_BOUNDS[self._count], "TPU_PROCESS_BOUNDS": "1,1,1"}

    @cached_property
    def _mesh(self) -> Mesh:
        try:
            found: list[Any] = jax.local_devices(backend=self._device)
        except RuntimeError as error:
            raise InputError(
                f"JAX cannot use --device {self._device} ({str(error).partition('.')[0]}). Install its plugin: "
                'pip install "jax[tpu]" or "jax[cuda13]".'
            ) from None
        if len(found) < self._count:
            raise InputError(f"--tp-size needs {self._count} devices on this machine, and JAX sees {len(found)}.")
        hosts = range(jax.process_count()) if self._setup.placement.processes > 1 else [jax.process_index()]
        return Mesh(np.array([d for h in hosts for d in jax.local_devices(h, self._device)[: self._count]]), (AXIS,))


def token_sizes(most: int, kernels: Kernels, on_cpu: bool) -> list[int]:
    """Padding is free while a step is bound by memory, and each size costs a compilation."""
    sizes, last = [1, 8, 32, 128] if on_cpu else [1, 16, 64, 128, 256], most + -most % 64
    while sizes[-1] < most:
        sizes += [sizes[-1] * 2] if on_cpu else [sizes[-1] * 3 // 2, sizes[-1] * 2]
    return [*(size for size in sizes if kernels.fewest_tokens <= size < most), last]
