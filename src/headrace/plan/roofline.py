"""How long a step should take: each part is bound by memory or by arithmetic, and some costs are fixed."""

import math
from collections import Counter
from dataclasses import astuple

from headrace.models.base import Model
from headrace.models.sharding import Shard
from headrace.models.weights import Role
from headrace.plan.footprint import Footprint, weight_bytes
from headrace.plan.hardware import Device, Rates

_SUM_SECONDS = 15e-6  # of one sum over ranks, however small


class Roofline:
    def __init__(
        self, model: Model, shard: Shard, itemsize: int, device: Device, footprint: Footprint, has_8_bit_kv: bool
    ) -> None:
        self._runtime, self._kv_itemsize = device.runtime, 1 if has_8_bit_kv else itemsize
        self._rates = Rates(*(rate / device.runtime.sharers for rate in astuple(device.rates)))
        # Bytes and parameters on one device: of the layers' dense matrices, of their experts, and of the head.
        self._dense, self._experts, self._head = [0, 0], [0, 0], [0, 0]
        matrices = [w for layer in model.table.layers for w in layer.values() if w.role is not Role.SCALE]
        for weight in [*matrices, head := model.table.outer.get("head")]:
            if not weight:
                continue
            shape = shard.fused_shape(weight.parts)
            part = self._head if weight is head else self._experts if len(shape) == 3 else self._dense
            part[0] += weight_bytes(weight, shard, itemsize)
            is_integer = weight.coding and not weight.coding.is_float
            part[1] += int(math.prod(shape) / (self._runtime.integer_speed if is_integer else 1))
        self._active_share = model.routing.chosen / model.routing.experts if model.routing else 1.0
        self._spec, self._windows = shard.attention(model.attentions[0]), Counter(a.window for a in model.attentions)
        self._sums = 2 * len(model.attentions) * (shard.ranks > 1)
        self._summed_bytes = 2 * model.config.hidden_size * itemsize * (1 - 1 / shard.ranks)
        self._activation_bytes = 2 * len(model.attentions) * footprint.step_token  # a token's, written and then read
        self._fixed_seconds = self._runtime.step_seconds + len(model.attentions) * self._runtime.layer_seconds

    @property
    def ridge_tokens(self) -> float:
        """The step whose arithmetic takes as long as reading every weight, and all else that each step pays."""
        reading = (self._dense[0] + self._experts[0]) / self._rates.bandwidth
        token = 2 * (self._dense[1] + self._experts[1] * self._active_share) / self._rates.flops
        return (reading + self._fixed_seconds + self._sums * _SUM_SECONDS) / token

    @property
    def ridge_rows(self) -> float:
        """The same for the head alone."""
        size_bytes, parameters = self._head if self._head[1] else self._dense
        return size_bytes / self._rates.bandwidth / (2 * parameters / self._rates.flops)

    def step_seconds(self, tokens: int, spans: int, context: float) -> float:
        """Each span gives one row of logits, and each token sees `context` others on average."""
        touched = 1 - (1 - self._active_share) ** tokens
        keys = sum(layers * min(context, window or context) for window, layers in self._windows.items())
        spec, runtime = self._spec, self._runtime
        return (
            self._bound(self._dense[0], 2 * tokens * self._dense[1])
            + self._bound(self._experts[0] * touched, 2 * tokens * self._experts[1] * self._active_share)
            + self._bound(self._head[0], 2 * spans * self._head[1])
            + self._bound(
                spans * keys * 2 * spec.kv_heads * spec.head_dim * self._kv_itemsize,
                tokens * keys * 4 * spec.query_heads * spec.head_dim / runtime.attention_share,
            )
            + self._sums * (_SUM_SECONDS + tokens * self._summed_bytes / self._rates.link)
            + tokens * self._activation_bytes / self._rates.bandwidth
            + self._fixed_seconds
            + spans * runtime.span_seconds
        )

    def _bound(self, size_bytes: float, flops: float) -> float:
        # Near the ridge the two overlap only in part. This curve fits cuBLAS and our own CPU products.
        return float(((size_bytes / self._rates.bandwidth) ** 3 + (flops / self._rates.flops) ** 3) ** (1 / 3))
