"""One rank's device under PyTorch, as the opening sees it."""

import copy
import importlib.util
import os
from collections.abc import Callable

import torch

from headrace.backends.group import Alone, Group
from headrace.backends.setup import Facts, Setup, share_of_host
from headrace.backends.torch.arrays import torch_dtype
from headrace.backends.torch.backend import TorchBackend
from headrace.backends.torch.card import Card
from headrace.backends.torch.group import TorchGroup
from headrace.backends.torch.weights import live_bytes, load_weights
from headrace.engine.scheduler import Capacity
from headrace.errors import InputError
from headrace.plan.runtimes import PLAIN_TORCH, TRITON

_WASTE = 1.25  # the allocator's blocks do not fit steps of every size
_LATE_BYTES = 128 << 20  # for cuBLAS's kernels, which are loaded as steps first need them


class TorchRig:
    def __init__(self, setup: Setup, device_name: str) -> None:
        self._setup, self._shard = setup, setup.shard(setup.placement.process)
        self._group: Group = Alone()
        self._device = device = _claim_device(setup, device_name)
        self._on_gpu, self._dtype = device.type == "cuda", torch_dtype(setup.dtype)
        self._card = _card(setup.options.kernels, device)
        is_tuned = self._on_gpu and self._card is not None
        self.runtime = TRITON if is_tuned else PLAIN_TORCH
        self.facts = Facts(
            backend="torch",
            device=device.type,
            device_name=torch.cuda.get_device_name(device) if self._on_gpu else device.type,
            kernels="triton" if self._card else "plain",
            threads=torch.get_num_threads(),
            cuda_graphs=is_tuned and not setup.options.disable_cuda_graph,
        )

    def join(self) -> Group:
        self._group = TorchGroup(self._setup.placement, self._device)
        return self._group

    def memory(self) -> tuple[int, int]:
        if not self._on_gpu:
            return share_of_host(self._setup.placement.local_count)
        torch.cuda.empty_cache()
        self._free_at_start, total = torch.cuda.mem_get_info(self._device)
        return total, self._free_at_start

    def product(self, outputs: int, inputs: int, rows: int) -> Callable[[], object]:
        row = torch.randn(1, inputs, dtype=self._dtype, device=self._device)
        x, weight = row.repeat(rows, 1), row.repeat(outputs, 1)
        return lambda: torch.nn.functional.linear(x, weight)[0, 0].item()

    def for_draft(self, setup: Setup) -> "TorchRig":
        rig = copy.copy(self)
        rig._setup, rig._shard = setup, setup.shard(setup.placement.process)
        return rig

    def load(self) -> list[int]:
        setup = self._setup
        self.weights = load_weights(
            setup.model.table, setup.source, self._shard, setup.dtype, self._device, setup.threads
        )
        return [live_bytes(self.weights)]

    def build(self, capacity: Capacity, beside: TorchBackend | None = None) -> TorchBackend:
        torch.cuda.empty_cache()
        backend = TorchBackend(self._setup, self.weights, capacity, self._device, self._card, beside)
        if self._on_gpu:
            self._group.wait_for_all()  # a rank that is still loading would leave the others spinning on their cards
            torch.cuda.reset_peak_memory_stats()
            try:
                backend.warm_up(capture=self.facts.cuda_graphs)
                backend.check_kernels()
                backend.passing_bytes = torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()
            except torch.OutOfMemoryError:
                if self._group.ranks > 1:  # the others are waiting in a sum
                    raise
        return backend

    def peak_bytes(self, backends: list[TorchBackend]) -> int:
        if not self._on_gpu:
            return sum(backend.held_bytes for backend in backends)
        if not all(backend.is_warm for backend in backends):
            return self._free_at_start + self.runtime.reserve_bytes
        passing = sum(backend.passing_bytes for backend in backends)
        torch.cuda.empty_cache()
        return int(self._free_at_start - torch.cuda.mem_get_info(self._device)[0] + passing * _WASTE + _LATE_BYTES)


def _claim_device(setup: Setup, name: str) -> torch.device:
    try:
        device = torch.device(name)
        if device.type != "cuda":
            torch.ones(1, device=device).item()
    except (RuntimeError, AssertionError, ImportError):
        raise InputError(f"PyTorch {torch.__version__} cannot use --device {name}. Try cuda or cpu.") from None
    if device.type == "cpu":
        torch.set_num_threads(setup.threads)
    if device.type != "cuda":
        return device
    first, visible = (device.index or 0) + setup.options.base_gpu_id, torch.cuda.device_count()
    if first + setup.placement.local_count > visible:
        raise InputError(
            f"This needs {first + setup.placement.local_count} GPUs and PyTorch {torch.__version__} sees {visible}. "
            "Check CUDA_VISIBLE_DEVICES and that PyTorch is a CUDA build, or lower --tp-size and --dp-size."
        )
    torch.cuda.set_device(device := torch.device("cuda", first + setup.placement.local_index))
    return device


def _card(kernels: str, device: torch.device) -> Card | None:
    if kernels == "plain" or (kernels == "auto" and device.type != "cuda"):
        return None
    if not importlib.util.find_spec("triton"):
        raise InputError(
            "The kernels need Triton, which CUDA builds of PyTorch bring. Install it, or pass --kernels plain."
        )
    if device.type != "cuda" and os.environ.get("TRITON_INTERPRET") != "1":
        raise InputError(
            "--kernels triton needs --device cuda, or TRITON_INTERPRET=1 to run them very slowly on a CPU."
        )
    if device.type == "cuda" and torch.cuda.get_device_capability(device) < (8, 0):
        raise InputError(
            f"The kernels need Ampere or later, not a {torch.cuda.get_device_name(device)}. Pass --kernels plain."
        )
    return Card.of(device)
