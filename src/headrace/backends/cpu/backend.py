"""The CPU back end: the model traced once into a program, over one pool of KV pages."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from headrace.backends.cpu import layout
from headrace.backends.cpu.adapters import Slots
from headrace.backends.cpu.inputs import StepInputs
from headrace.backends.cpu.ops import KEEP_KERNEL, STORE_KERNEL, CpuOps, LayerKV
from headrace.backends.cpu.program import Argument, Call, Team, counter
from headrace.backends.cpu.recording import Tensor
from headrace.backends.cpu.sparse import LABEL_KERNEL, Plane
from headrace.backends.cpu.weights import Loaded
from headrace.backends.setup import Setup
from headrace.engine.scheduler import Capacity
from headrace.engine.step import DRAW, Draws, Ints, Samples, Step
from headrace.models.weights import Table

_NO_INTS = np.empty(0, np.int32)


class CpuBackend:
    def __init__(self, setup: Setup, weights: Table[Loaded], capacity: Capacity, beside: "CpuBackend | None") -> None:
        assert capacity.page_size == layout.PAGE_SIZE
        model, threads = setup.model, setup.threads
        config, layers = model.config, len(model.attentions)
        page_stride = layout.page_elements(layers, config.kv_heads, config.head_size)
        pool = beside.pool if beside and model.shares_kv else layout.zeros(capacity.pages * page_stride, setup.kv_dtype)
        layer_stride = config.kv_heads * layout.head_elements(config.head_size)
        plane = beside.plane if beside and model.shares_kv else None
        if model.heavy_channels is not None and not plane:
            plane = Plane.empty(model.heavy_channels, config.head_size, capacity.pages, setup.kv_dtype)
        kv: list[LayerKV | Tensor] = [
            LayerKV(pool[layer * layer_stride :], page_stride, plane and plane.from_head(layer * config.kv_heads))
            for layer in range(layers)
        ]
        self.pool: NDArray[Any] = pool
        self.plane: Plane | None = plane
        self.kept: Tensor | None = None
        if model.state_width and not beside:
            shape = capacity.pages * capacity.page_size, layout.padded(model.state_width)
            self.kept = Tensor(layout.zeros(shape, setup.dtype), model.state_width, counter())
        kv += filter(None, [(beside or self).kept])

        self._inputs, self._logit_rows = StepInputs(capacity, model.recalls_states), _NO_INTS
        ops = CpuOps(setup.dtype, threads, self._inputs)
        slots = Slots(model.whole_table, weights, setup.adapter_room, setup.dtype)
        self.seat_adapter = slots.seat
        hidden, _ = model.forward(ops, slots.weights, kv, self._inputs)
        body = ops.recording.take_calls()
        logits = model.head(ops, weights, ops.logit_rows(hidden, self._inputs))
        head = ops.recording.take_calls()

        self._states = logits.data[:, : logits.width] if model.embeds else None
        nothing = Draws.plain(np.empty(0, DRAW))
        self._sampler = Call(
            "sampler.sample",
            *(self._inputs.slice_count, 1, 1),
            logits=logits.data,
            vocab=config.logit_count,
            width=logits.data.shape[1],
            spare=layout.zeros((threads, 2, logits.data.shape[1])),
            first_row=0,
            **_sampler_arguments(nothing, Samples.empty(nothing)),
        )
        self._copier = Call(
            "cache.copy_slots",
            *(counter(1), 1, layers * config.kv_heads),
            slots=0,
            sources=_NO_INTS,
            targets=_NO_INTS,
            pool=pool,
            page_stride=page_stride,
            channels=layout.padded(config.head_size),
        )
        heads = layers * config.kv_heads
        self._labellers = [plane.label(heads, counter(), _NO_INTS, pool=pool, page_stride=page_stride)] if plane else []
        self.calls = [*body, *head, self._sampler]
        self._team: Team = beside._team if beside else Team(threads)
        # A chunk in the middle of a prompt needs nothing that comes after the last layer's keys and values.
        last = [KEEP_KERNEL] if self.kept else [STORE_KERNEL, LABEL_KERNEL]
        kv_end = max(index for index, call in enumerate(body) if call.signature.kernel in last) + 1
        programs = self._team.prepare(
            body[:kv_end], body + head, head, [self._sampler], [self._copier, *self._labellers]
        )
        self._kv_only, self._body_and_head, self._head, self._sample, self._copy = programs

    def forward(self, step: Step) -> None:
        self._inputs.fill(step)
        self._logit_rows = step.logit_rows
        self._inputs.choose_slice(step.logit_rows[: len(self._inputs.slice)])
        self._team.start(self._body_and_head if len(step.logit_rows) else self._kv_only)

    def sample(self, draws: Draws) -> Samples:
        samples, states = Samples.empty(draws), []
        self._sampler.rebind(**_sampler_arguments(draws, samples))
        self._team.finish()
        for first in range(0, len(self._logit_rows), len(self._inputs.slice)):
            if first:
                self._inputs.choose_slice(self._logit_rows[first : first + len(self._inputs.slice)])
                self._team.run(self._head)
            if self._states is None:
                self._sampler.rebind(first_row=first)
                self._team.run(self._sample)
            else:
                states.append(self._states[: self._inputs.slice_count[0]].copy())
        return samples if self._states is None else Samples.of_states(draws, states)

    def finish(self) -> None:
        self._team.finish()

    def copy_kv(self, sources: Ints, targets: Ints) -> None:
        self._copier.rebind(slots=len(sources), sources=sources.astype(np.int32), targets=targets.astype(np.int32))
        for call in self._labellers:
            call.rows[0] = len(targets)
            call.rebind(slots=self._copier.arguments["targets"])
        self._team.run(self._copy)
        if self.kept:
            self.kept.data[targets] = self.kept.data[sources]

    def close(self) -> None:
        self._team.close()


def _sampler_arguments(draws: Draws, samples: Samples) -> dict[str, Argument]:
    return {
        "draws": draws.rows,
        "edit_starts": draws.edit_starts,
        "edits": draws.edits,
        "probe_starts": draws.probe_starts,
        "probes": draws.probes,
        "masks": draws.masks,
        "tokens": samples.tokens,
        "logprobs": samples.logprobs,
        "top_width": samples.top_tokens.shape[1],
        "top_tokens": samples.top_tokens,
        "top_logprobs": samples.top_logprobs,
        "probe_logprobs": samples.probe_logprobs,
    }
