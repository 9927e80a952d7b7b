"""The model's ops on the CPU. Each only records kernel calls; the team replays the record for every step."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from headrace.backends.cpu import layout
from headrace.backends.cpu.inputs import StepInputs
from headrace.backends.cpu.isa import active_isa
from headrace.backends.cpu.layout import padded, zeros
from headrace.backends.cpu.products import GROUP_ROWS, Products
from headrace.backends.cpu.program import Argument, Call, counter
from headrace.backends.cpu.recording import Recording, Tensor
from headrace.backends.cpu.sparse import Plane, sparse_work
from headrace.backends.cpu.weights import Matrix
from headrace.models.ops import Activation, Attention, Routing, Weights
from headrace.models.rope import Rope
from headrace.models.weights import EXPERT_MATRICES

Floats = NDArray[np.float32]

STORE_KERNEL, KEEP_KERNEL = "cache.rotate_and_store", "rows.scatter"
_NO_WINDOW = 1 << 30
_UNUSED = np.zeros(1, np.float32)


@dataclass(frozen=True)
class LayerKV:
    pool: NDArray[Any]  # from this layer's place in the first page on
    page_stride: int
    plane: Plane | None


class CpuOps:
    def __init__(self, dtype: np.dtype[Any], threads: int, step: StepInputs | None = None) -> None:
        self.recording = Recording()
        self._operand, self._threads = layout.operand_dtype(dtype), threads
        self._product = Products(self.recording, dtype, threads, step)
        self._angles: dict[Rope, Tensor] = {}
        self._attention_work: dict[Attention, tuple[dict[str, Argument], dict[str, Argument]]] = {}
        self._sparse_work: dict[Attention, dict[str, Argument]] = {}
        self._pairs: dict[Routing, tuple[NDArray[Any], ...]] = {}

    def embed(self, step: StepInputs, table: Matrix, scale: float = 1.0) -> Tensor:
        out = self.recording.tensor(step.token_count, len(step.tokens), table.true_inputs)
        own: dict[str, Argument] = {"tokens": step.tokens, "table": table.panels, "scale": float(scale)}
        if coding := table.coding:
            group = coding.group or table.inputs
            own |= {"bits": coding.bits, "scales": table.scales, "zeros": table.zeros, "scale_group": group}
        self.recording.by_rows(
            "rows.embed_codes" if coding else "rows.embed", out, **own, out=out.data, width=table.inputs
        )
        return out

    def norm(self, x: Tensor, scale: Floats, eps: float) -> Tensor:
        return self._norm(x, scale, eps, self.recording.like(x, x.width, self._operand), is_plain=False)

    def linear(self, h: Tensor, weight: Matrix) -> Tensor:
        return self._product(h, weight, self.recording.like(h, weight.outputs))

    def gated_linear(self, h: Tensor, weight: Matrix, activation: Activation) -> Tensor:
        return self._product(h, weight, self.recording.like(h, weight.outputs, self._operand), activation=activation)

    def add_linear(self, x: Tensor, h: Tensor, weight: Matrix) -> Tensor:
        return self._product(h, weight, x, accumulate=True)

    def add_normed_linear(
        self, x: Tensor, h: Tensor, weight: Matrix, scale: Floats, eps: float, plus: Tensor | None = None
    ) -> Tensor:
        output = self.add_linear(plus, h, weight) if plus else self.linear(h, weight)
        return self._norm(output, scale, eps, x, is_plain=True, accumulate=True)

    def experts(
        self, h: Tensor, weights: Weights, step: StepInputs, routing: Routing, onto: Tensor | None = None
    ) -> Tensor:
        gate_up, down = (weights[name] for name in EXPERT_MATRICES)
        scores = self.logits(h, weights["router"], routing.cap)
        pairs, group_count = len(h.data) * routing.chosen, counter()
        if routing not in self._pairs:
            groups = zeros(pairs // GROUP_ROWS + routing.experts, layout.GROUP)
            self._pairs[routing] = zeros(pairs, np.int32), zeros(pairs), zeros(pairs, np.int32), groups
        choices, shares, places, groups = self._pairs[routing]
        common: dict[str, Any] = {"experts": routing.experts, "chosen": routing.chosen, "choices": choices}
        self.recording.by_rows(
            "experts.route",
            h,
            **common,
            shares=shares,
            scores=scores.data,
            width=padded(scores.width),
            renormalise=routing.renormalise,
        )
        self.recording.calls.append(
            Call(
                "experts.sort",
                *(counter(1), 1, 1),
                tokens=h.rows,
                **common,
                places=places,
                cursors=np.zeros(routing.experts, np.int32),
                group_rows=GROUP_ROWS,
                groups=groups,
                group_count=group_count,
            )
        )
        common = {"chosen": routing.chosen, "places": places}
        # Each expert starts on a tile. The count of these tensors is of groups, not of rows.
        x = self.recording.tensor(group_count, pairs + routing.experts * active_isa().tile_rows, h.width, self._operand)
        self.recording.by_rows("experts.spread", h, **common, x=h.data, out=x.data, width=padded(h.width))
        x = self._product(
            x, gate_up, self.recording.like(x, gate_up.outputs, self._operand), routing.activation, groups=groups
        )
        x = self._product(x, down, self.recording.like(x, down.outputs), groups=groups)
        out = onto or self.recording.like(h, down.outputs)
        self.recording.by_rows(
            "experts.combine",
            h,
            **common,
            shares=shares,
            x=x.data,
            out=out.data,
            width=padded(out.width),
            accumulate=onto is not None,
        )
        return out

    def add_experts(self, x: Tensor, h: Tensor, weights: Weights, step: StepInputs, routing: Routing) -> Tensor:
        return self.experts(h, weights, step, routing, onto=x)

    def states(self, x: Tensor, scale: Floats, eps: float) -> Tensor:
        return self._norm(x, scale, eps, self.recording.like(x, x.width), is_plain=True)

    def copy(self, x: Tensor) -> Tensor:
        return self._gather(x.data, np.arange(len(x.data), dtype=np.int32), self.recording.like(x, x.width))

    def join(self, *parts: Tensor) -> Tensor:
        out, column = self.recording.like(parts[0], sum(part.width for part in parts), self._operand), 0
        for x in parts:
            sizes = {"true_width": x.width, "width": padded(x.width), "column": column, "out_width": padded(out.width)}
            self.recording.by_rows("rows.place", x, x=x.data, out=out.data, **sizes)
            column += x.width
        return out

    def remember(self, x: Tensor, states: Tensor, step: StepInputs, is_guess: bool = False) -> Tensor:
        chosen = step.state_slots[1] if is_guess else step.slots
        self.recording.by_rows(KEEP_KERNEL, x, chosen=chosen, x=x.data, out=states.data, width=padded(x.width))
        return states

    def recall(self, states: Tensor, step: StepInputs) -> Tensor:
        out = self.recording.tensor(step.token_count, len(step.tokens), states.width)
        return self._gather(states.data, step.state_slots[0], out)

    def logits(self, h: Tensor, weight: Matrix, cap: float | None = None, scale: float = 1.0) -> Tensor:
        return self._product(h, weight, self.recording.like(h, weight.outputs), cap=cap or 0.0, scale=scale)

    def logit_rows(self, x: Tensor, step: StepInputs) -> Tensor:
        """The slice of rows whose logits are taken next."""
        return self._gather(x.data, step.slice, self.recording.tensor(step.slice_count, len(step.slice), x.width))

    def attention(
        self,
        qkv: Tensor,
        kv: LayerKV,
        step: StepInputs,
        spec: Attention,
        query_scale: Floats | None = None,
        key_scale: Floats | None = None,
    ) -> tuple[Tensor, LayerKV]:
        pool: dict[str, Any] = {"pool": kv.pool, "page_stride": kv.page_stride}
        self.recording.by_rows(
            STORE_KERNEL,
            qkv,
            qkv=qkv.data,
            width=padded(qkv.width),
            query_heads=spec.query_heads,
            kv_heads=spec.kv_heads,
            head_dim=spec.head_dim,
            channels=padded(spec.head_dim),
            has_norms=query_scale is not None,
            query_scale=_UNUSED if query_scale is None else query_scale,
            key_scale=_UNUSED if key_scale is None else key_scale,
            eps=spec.norm_eps,
            angles=self._angles_of(spec.rope, step).data,
            slots=step.slots,
            **pool,
        )
        out = self.recording.like(qkv, spec.query_heads * spec.head_dim, self._operand)
        own: dict[str, Argument] = pool | {
            "qkv": qkv.data,
            "qkv_width": padded(qkv.width),
            "out": out.data,
            "out_width": padded(out.width),
        }
        for kernel, shared in zip(
            ("attention.attend", "attention.merge"), self._plan(spec, step, kv.pool.dtype), strict=True
        ):
            count = shared["piece_count"]
            assert isinstance(count, np.ndarray)
            self.recording.calls.append(Call(kernel, count, 1, spec.kv_heads, **shared, **own))
        if spec.heavy_tokens and kv.plane:
            if spec not in self._sparse_work:
                self._sparse_work[spec] = sparse_work(spec, step, self._threads)
            own |= self._sparse_work[spec] | kv.plane.arguments
            self.recording.calls += [
                kv.plane.label(spec.kv_heads, step.token_count, step.slots, **pool),
                Call("sparse.attend", step.sparse_count, 1, spec.kv_heads, **own),
            ]
        return out, kv

    def _plan(
        self, spec: Attention, step: StepInputs, kv_dtype: np.dtype[Any]
    ) -> tuple[dict[str, Argument], dict[str, Argument]]:
        """Cut the step into pieces, once for all layers that are alike. Returns arguments for `attend` and `merge`."""
        if spec in self._attention_work:
            return self._attention_work[spec]
        threads, tile_rows = self._threads, active_isa().tile_rows
        group, channels = spec.query_heads // spec.kv_heads, padded(spec.head_dim)
        most_rows = math.ceil(max(layout.PIECE_ROWS, group) / tile_rows) * tile_rows
        partial = channels + layout.PARTIAL_STATS
        pieces, merges = (zeros(len(step.tokens) + layout.PARTIAL_ROWS, layout.PIECE) for _ in range(2))
        piece_count, merge_count = counter(), counter()
        common: dict[str, Argument] = {
            "span_starts": step.span_starts,
            "span_cached": step.span_cached,
            "span_guesses": step.span_guesses,
            "positions": step.positions,
            "page_table": step.page_table,
            "table_width": step.table_width,
            "sweeps": zeros(3 * len(step.tokens) + layout.PARTIAL_ROWS, layout.SWEEP),
            "sweep_count": counter(),
            "group": group,
            "window": spec.window or _NO_WINDOW,
        }
        work: dict[str, Argument] = {"pieces": pieces, "piece_count": piece_count}
        self.recording.calls.append(
            Call(
                "pieces.plan",
                *(counter(1), 1, 1),
                spans=step.span_count,
                span_ends=step.dense_ends if spec.heavy_tokens else step.span_starts[1:],
                runs=step.shared_runs,
                run_count=step.run_count,
                kv_heads=spec.kv_heads,
                threads=threads,
                merges=merges,
                merge_count=merge_count,
                **common | work,
            )
        )
        common |= {
            "head_dim": spec.head_dim,
            "channels": channels,
            "scale": spec.scale,
            "cap": float(spec.score_cap or 0),
            "temperature_length": spec.temperature_length or 0,
            "first_entry": spec.first_entry,
            "ancestors": step.ancestors,
            "chunk_offsets": self.recording.chunk_offsets(channels),
            "partials": zeros((spec.kv_heads, layout.PARTIAL_ROWS, partial)),
            "most_rows": most_rows,
            "operands": zeros((threads, most_rows * channels + tile_rows * layout.BLOCK), self._operand),
            "results": zeros((threads, most_rows + tile_rows, partial)),
            "path_pages": zeros((threads, 3, layout.head_elements(spec.head_dim)), kv_dtype),
        }
        self._attention_work[spec] = common | work, common | {"pieces": merges, "piece_count": merge_count}
        return self._attention_work[spec]

    def _angles_of(self, rope: Rope, step: StepInputs) -> Tensor:
        if rope not in self._angles:
            half = len(rope.frequencies)
            out = self._angles[rope] = Tensor(zeros((len(step.tokens), 2 * half)), 2 * half, step.token_count)
            frequencies = np.array(rope.frequencies, np.float32)
            self.recording.by_rows(
                "rows.angles",
                out,
                positions=step.positions,
                frequencies=frequencies,
                half=half,
                magnitude=float(rope.magnitude),
                out=out.data,
            )
        return self._angles[rope]

    def _gather(self, x: NDArray[Any], chosen: NDArray[np.int32], out: Tensor) -> Tensor:
        self.recording.by_rows("rows.gather", out, chosen=chosen, x=x, out=out.data, width=padded(out.width))
        return out

    def _norm(
        self, x: Tensor, scale: Floats, eps: float, out: Tensor, is_plain: bool, accumulate: bool = False
    ) -> Tensor:
        self.recording.by_rows(
            "rows.norm",
            x,
            x=x.data,
            true_width=x.width,
            width=padded(x.width),
            scale=scale,
            eps=eps,
            out=out.data,
            is_plain=is_plain,
            accumulate=accumulate,
        )
        return out
