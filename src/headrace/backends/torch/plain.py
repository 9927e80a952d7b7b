"""The model's ops in plain PyTorch: the twin that every kernel is tested against. They are differentiable."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn import functional

from headrace.backends.torch.arrays import upload
from headrace.backends.torch.matrix import Matrix
from headrace.checkpoint.codes import LARGEST_FLOAT8
from headrace.engine.step import NO_ADAPTER, Step
from headrace.models.ops import Activation, Attention, Routing, Weights
from headrace.models.rope import Rope
from headrace.models.sharding import Shard
from headrace.models.sparsity import FIRST_TOKENS, RECENT_TOKENS
from headrace.models.weights import EXPERT_MATRICES, Axis

PAGE_SIZE = 16


@dataclass(eq=False)
class StepTensors:
    tokens: Tensor
    positions: Tensor
    slots: Tensor
    adapters: Tensor | None  # each token's slot, unless no token has one
    state_slots: Tensor  # as a step has them
    turns: dict[Rope, Tensor] = field(default_factory=dict, kw_only=True)  # worked out once for all layers


@dataclass(eq=False)
class PlainStep(StepTensors):
    host: Step


class LabelledKV(NamedTuple):
    """Of a layer with Double Sparsity."""

    pool: Tensor
    labels: Tensor  # [slots, kv heads, heavy channels]
    channels: Tensor  # [kv heads, heavy channels]


KV = Tensor | LabelledKV


class PlainOps:
    """KV is [slots, kv heads, keys and values, head_dim], with FP8 as bytes. The residual stream is of `dtype`."""

    def __init__(self, shard: Shard, device: torch.device, dtype: torch.dtype, adapter_slots: int = 0) -> None:
        self.shard, self.device, self.dtype = shard, device, dtype
        self._slot_numbers = torch.arange(adapter_slots, device=device)
        self._is_foreign: Tensor | None = None  # [tokens, slots, 1] in a step with adapters
        self._vocab = shard.cut(Axis("vocab", shard.config.vocab_size))
        self._frequencies: dict[Rope, Tensor] = {}
        self.watch: Callable[..., None] | None = None  # is shown each layer's q and k, before and after rotation

    def stage(self, step: Step) -> PlainStep:
        columns = step.tokens, step.positions, step.slots, step.span_adapters.repeat(np.diff(step.span_starts))
        staged = upload(np.vstack([*columns, step.draft_slots()]), self.device)
        tokens, positions, slots, adapters = staged[:4]
        return PlainStep(tokens, positions, slots, adapters if has_adapters(step) else None, staged[4:], step)

    def embed(self, step: StepTensors, table: Matrix, scale: float = 1.0) -> Tensor:
        step.turns.clear()
        self._is_foreign = None if step.adapters is None else (step.adapters[:, None] != self._slot_numbers)[:, :, None]
        if self.shard.ranks == 1:
            x = table[step.tokens].floats(self.dtype)
        else:
            own = step.tokens - self._vocab.start
            is_held = (own >= 0) & (step.tokens < self._vocab.end)
            x = self._sum_over_ranks(torch.where(is_held[:, None], table[own * is_held].floats(self.dtype), 0))
        return x if scale == 1 else x * scale

    def norm(self, x: Tensor, scale: Tensor, eps: float) -> Tensor:
        return self.states(x, scale, eps).to(x.dtype)

    def linear(self, h: Tensor, weight: Matrix) -> Tensor:
        return self._adapt(self._multiply(self._ordered(h, weight), weight), h, weight)

    def gated_linear(self, h: Tensor, weight: Matrix, activation: Activation) -> Tensor:
        gate, up = self.linear(h, weight).float().chunk(2, dim=-1)
        gate = functional.silu(gate) if activation == "silu" else functional.gelu(gate, approximate="tanh")
        return (gate * up).to(h.dtype)

    def add_linear(self, x: Tensor, h: Tensor, weight: Matrix) -> Tensor:
        # The sum over ranks must count the residual and the bias once, so rank 0 brings them.
        if self.shard.rank:
            return self._sum_over_ranks(self.linear(h, weight.unbiased()))
        return self._sum_over_ranks(self._accumulate(x, h, weight))

    def add_normed_linear(
        self, x: Tensor, h: Tensor, weight: Matrix, scale: Tensor, eps: float, plus: Tensor | None = None
    ) -> Tensor:
        weight = weight.unbiased() if self.shard.rank else weight
        share = self.linear(h, weight) if plus is None else self._accumulate(plus, h, weight)
        return self._add_norm(x, self._sum_over_ranks(share), scale, eps)

    def experts(
        self, h: Tensor, weights: Weights, step: StepTensors, routing: Routing, onto: Tensor | None = None
    ) -> Tensor:
        scores = _capped(functional.linear(h.float(), weights["router"].weight.float()), routing.cap)
        # Sorted stably, so that a tie goes to the lower expert as it does in the kernels.
        shares, chosen = (
            ranked[:, : routing.chosen] for ranked in scores.softmax(1).sort(descending=True, stable=True)
        )
        if routing.renormalise:
            shares = shares / shares.sum(1, keepdim=True)
        total = torch.zeros_like(h, dtype=torch.float32) if onto is None else onto.float()
        held = self.shard.cut(Axis("experts", routing.experts))
        for expert in chosen.unique().tolist():
            if held.start <= expert < held.end:
                gate_up, down = (weights[name][expert - held.start] for name in EXPERT_MATRICES)
                rows, ranks = torch.where(chosen == expert)
                output = self.linear(self.gated_linear(h[rows], gate_up, routing.activation), down)
                total = total.index_add(0, rows, output * shares[rows, ranks, None])
        return total.to(h.dtype)

    def add_experts(self, x: Tensor, h: Tensor, weights: Weights, step: StepTensors, routing: Routing) -> Tensor:
        return self._sum_over_ranks(self.experts(h, weights, step, routing, onto=None if self.shard.rank else x))

    def states(self, x: Tensor, scale: Tensor, eps: float) -> Tensor:
        return functional.rms_norm(x.float(), scale.shape, scale, eps)

    def copy(self, x: Tensor) -> Tensor:
        return x.clone()

    def join(self, *parts: Tensor) -> Tensor:
        return torch.cat([part.to(self.dtype) for part in parts], dim=1)

    def remember(self, x: Tensor, states: Tensor, step: StepTensors, is_guess: bool = False) -> Tensor:
        """`states` has a last row to spare, for the slot -1."""
        states[step.state_slots[1] if is_guess else step.slots] = x.to(self.dtype)
        return states

    def recall(self, states: Tensor, step: StepTensors) -> Tensor:
        return states[step.state_slots[0]]

    def logits(self, h: Tensor, weight: Matrix, cap: float | None = None, scale: float = 1.0) -> Tensor:
        logits = self._wide_multiply(self._ordered(h, weight), weight)
        if self.shard.ranks > 1:
            logits = self._join_ranks(logits)[:, : self.shard.config.logit_count]
        return _capped(logits if scale == 1 else logits * scale, cap)

    def attention(
        self,
        qkv: Tensor,
        kv: KV,
        step: PlainStep,
        spec: Attention,
        query_scale: Tensor | None = None,
        key_scale: Tensor | None = None,
    ) -> tuple[Tensor, KV]:
        spec = self.shard.attention(spec)
        heads = qkv.unflatten(1, (-1, spec.head_dim))
        q, k, v = heads.split([spec.query_heads, spec.kv_heads, spec.kv_heads], dim=1)
        normed = [x if s is None else self.states(x, s, spec.norm_eps) for x, s in ((q, query_scale), (k, key_scale))]
        q, k = (self._rotate(x.float(), step, spec).to(qkv.dtype) for x in normed)
        if self.watch:
            self.watch(*normed, q, k)
        pool, outputs = kv if isinstance(kv, Tensor) else kv.pool, []
        pool[step.slots] = stored = _stored(torch.stack([k, v], dim=2), pool.dtype)
        if isinstance(kv, LabelledKV):
            kv.labels[step.slots] = stored[:, :, 0].take_along_dim(kv.channels[None].long(), dim=2)
        for span in range(len(step.host.span_cached)):
            slots, visible = (upload(array, self.device) for array in _keys_of(step.host, span, spec))
            keys, values = _widened(pool[slots], qkv.dtype).unbind(2)
            own = slice(*step.host.span_starts[span : span + 2])
            if isinstance(kv, LabelledKV) and step.host.is_sparse[own].any():
                heavy = _heavy_keys(
                    q[own], step.positions[own], _widened(kv.labels[slots], qkv.dtype), kv.channels, spec
                )
                visible = visible & (heavy | upload(~step.host.is_sparse[own, None], self.device))
            outputs.append(_attend(q[own], step.positions[own], keys, values, visible, spec))
        return torch.cat(outputs).flatten(1), kv

    def _accumulate(self, x: Tensor, h: Tensor, weight: Matrix) -> Tensor:
        return self._adapt(self._multiply_onto(x, self._ordered(h, weight), weight), h, weight)

    def _adapt(self, out: Tensor, h: Tensor, weight: Matrix) -> Tensor:
        """See backends.slots."""
        if self._is_foreign is None or not weight.adapters:
            return out
        ranks = self._multiply(h, weight.adapters[0]).unflatten(1, (len(self._slot_numbers), -1))
        return self._multiply_onto(out, ranks.masked_fill_(self._is_foreign, 0).flatten(1), weight.adapters[1])

    def _ordered(self, h: Tensor, weight: Matrix) -> Tensor:
        if weight.order is None:
            return h
        return (self._join_ranks(h) if weight.reads_all_ranks else h).index_select(1, weight.order)

    def _multiply(self, h: Tensor, weight: Matrix) -> Tensor:
        return functional.linear(h, self._floats(weight), weight.bias)

    def _multiply_onto(self, x: Tensor, h: Tensor, weight: Matrix) -> Tensor:
        return torch.addmm(x if weight.bias is None else x + weight.bias, h, self._floats(weight).T)

    def _floats(self, weight: Matrix) -> Tensor:
        return weight.floats(self.dtype)

    def _add_norm(self, x: Tensor, output: Tensor, scale: Tensor, eps: float) -> Tensor:
        return x + self.norm(output, scale, eps)

    def _wide_multiply(self, h: Tensor, weight: Matrix) -> Tensor:
        return self._multiply(h, weight).float()

    def _join_ranks(self, x: Tensor) -> Tensor:
        shares = x.new_empty((self.shard.ranks * len(x), x.shape[1])).chunk(self.shard.ranks)
        dist.all_gather(list(shares), x)
        return torch.cat(shares, dim=1)

    def _sum_over_ranks(self, x: Tensor) -> Tensor:
        if self.shard.ranks > 1:
            dist.all_reduce(x)
        return x

    def _turns(self, rope: Rope, step: StepTensors) -> Tensor:
        """[tokens, cosines and sines, head_dim / 2]"""
        if rope not in self._frequencies:
            self._frequencies[rope] = torch.tensor(rope.frequencies, dtype=torch.float32, device=self.device)
        if rope not in step.turns:
            angles = step.positions[:, None] * self._frequencies[rope]
            step.turns[rope] = torch.stack([angles.cos(), angles.sin()], dim=1) * rope.magnitude
        return step.turns[rope]

    def _rotate(self, heads: Tensor, step: StepTensors, spec: Attention) -> Tensor:
        (low, high), (cos, sin) = heads.chunk(2, dim=-1), self._turns(spec.rope, step).split(1, dim=1)
        return torch.cat([low * cos - high * sin, high * cos + low * sin], dim=-1)


def has_adapters(step: Step) -> bool:
    return bool(step.span_adapters.max() > NO_ADAPTER)


def _stored(entries: Tensor, pool_dtype: torch.dtype) -> Tensor:
    if pool_dtype != torch.uint8:
        return entries
    return entries.clamp(-LARGEST_FLOAT8, LARGEST_FLOAT8).to(torch.float8_e4m3fn).view(torch.uint8)


def _widened(entries: Tensor, dtype: torch.dtype) -> Tensor:
    return entries.view(torch.float8_e4m3fn).to(dtype) if entries.dtype == torch.uint8 else entries


def _keys_of(step: Step, span: int, spec: Attention) -> tuple[np.ndarray, np.ndarray]:
    """The slots that a span reads, and which of them each of its tokens sees."""
    tokens, cached = slice(*step.span_starts[span : span + 2]), int(step.span_cached[span])
    positions, window = step.positions[tokens], spec.window
    root = cached + len(positions) - 1 - step.span_guesses[span]
    entries = np.arange(max(min(cached, root) - window + 1, 0) if window else 0, cached + len(positions))
    visible = entries <= np.minimum(positions, root)[:, None]
    visible &= entries >= positions.clip(max=spec.first_entry)[:, None]
    if guesses := step.span_guesses[span]:
        nodes = np.arange(1, guesses + 1, dtype=np.uint64)
        visible[:, -guesses:] = step.ancestors[tokens, None] >> nodes & np.uint64(1)
    if window:
        visible &= np.concatenate([entries[: -len(positions)], positions]) > positions[:, None] - window
    return step.page_table[span, entries // PAGE_SIZE] * PAGE_SIZE + entries % PAGE_SIZE, visible


def _heavy_keys(queries: Tensor, positions: Tensor, labels: Tensor, channels: Tensor, spec: Attention) -> Tensor:
    """[query heads, tokens, keys]: what each token would keep of the keys that it sees."""
    summed = queries.float().unflatten(1, (spec.kv_heads, -1)).sum(2).take_along_dim(channels[None].long(), dim=2)
    entries = torch.arange(len(labels), device=labels.device)
    is_kept = (entries < FIRST_TOKENS) | (entries > positions[:, None] - RECENT_TOKENS)
    scores = torch.einsum("thc,khc->htk", summed, labels.float()).masked_fill(is_kept, -torch.inf)
    best = scores.argsort(descending=True, stable=True)[:, :, : spec.heavy_tokens - FIRST_TOKENS - RECENT_TOKENS]
    return is_kept.expand_as(scores).scatter(2, best, True).repeat_interleave(spec.query_heads // spec.kv_heads, dim=0)


def _capped(x: Tensor, cap: float | None) -> Tensor:
    return cap * torch.tanh(x / cap) if cap else x


def _attend(
    queries: Tensor, positions: Tensor, keys: Tensor, values: Tensor, visible: Tensor, spec: Attention
) -> Tensor:
    q, k, v = (tensor.transpose(0, 1)[None] for tensor in (queries, keys, values))
    if not spec.score_cap and not spec.temperature_length:
        output = functional.scaled_dot_product_attention(q, k, v, visible, scale=spec.scale, enable_gqa=True)
    else:
        k, v = (tensor.repeat_interleave(spec.query_heads // spec.kv_heads, dim=1) for tensor in (k, v))
        scores = _capped(q.float() @ k.float().mT * spec.scale, spec.score_cap)
        if spec.temperature_length:
            scores = scores * (positions.log() / math.log(spec.temperature_length)).clamp(min=1)[:, None]
        output = scores.masked_fill(~visible, -torch.inf).softmax(-1).to(v.dtype) @ v
    return output[0].transpose(0, 1)
