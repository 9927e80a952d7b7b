"""Running the layers on the fused ops: as a CUDA graph for a small step, and eagerly for a large one."""

import bisect
import itertools
from collections.abc import Callable

import torch
from torch import Tensor

from headrace.backends.torch.staging import FusedStep, Stager
from headrace.engine.step import Step
from headrace.terminal import progress_bar

# Beyond the last, the device has enough to do while the host launches.
GRAPH_TOKENS = (1, 2, 4, 8, 16, 24, *range(32, 128, 16), *range(128, 513, 32))
_EAGER_MULTIPLE = 64


class Graphs:
    def __init__(self, stager: Stager, layers: Callable[[FusedStep], Tensor], most_tokens: int) -> None:
        self._stager, self._layers = stager, layers
        self._sizes = GRAPH_TOKENS[: bisect.bisect_left(GRAPH_TOKENS, most_tokens) + 1]
        self._captured: dict[tuple[int, bool], tuple[torch.cuda.CUDAGraph, Tensor]] = {}

    def __call__(self, step: Step) -> Tensor:
        """The residual stream, with padding rows at its end. It is valid until the next step."""
        place = bisect.bisect_left(self._sizes, tokens := len(step.tokens))
        padded = self._sizes[place] if place < len(self._sizes) else tokens + -tokens % _EAGER_MULTIPLE
        staged = self._stager.stage(step, padded)
        if (key := (padded, staged.adapters is not None)) not in self._captured:
            return self._layers(staged)
        graph, hidden = self._captured[key]
        graph.replay()
        return hidden

    def capture(self, samples: list[Step]) -> None:
        """Steps of one token, whose slot may be overwritten: one without an adapter, and one with if there can be."""
        pool, stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream()
        # Largest first, so that the smaller ones fit into its memory.
        wanted = list(itertools.product(reversed(self._sizes), samples))
        with progress_bar("Capturing CUDA graphs", len(wanted)) as advance, torch.cuda.stream(stream):
            for padded, sample in wanted:
                torch.cuda.synchronize()
                staged = self._stager.stage(sample, padded)
                staged.sparse_count = padded
                self._layers(staged)  # compiles kernels and lets cuBLAS allocate, neither of which a capture allows
                torch.cuda.synchronize()
                graph = torch.cuda.CUDAGraph()
                graph.capture_begin(pool, capture_error_mode="thread_local")
                self._captured[padded, staged.adapters is not None] = graph, self._layers(staged)
                graph.capture_end()
                advance(1)
        torch.cuda.synchronize()
        torch.cuda.empty_cache()  # what the trial runs left belongs to a stream that is never used again

    def release(self) -> None:
        self._captured.clear()
