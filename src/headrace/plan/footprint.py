"""The memory that a model takes on each device, worked out from its weight table."""

import math
from dataclasses import dataclass
from typing import Self

from headrace.models.adapters import AdapterRoom
from headrace.models.base import Model
from headrace.models.sharding import Shard
from headrace.models.weights import Role, Weight
from headrace.options import Options
from headrace.plan.runtimes import SPARSE_SCORE_BYTES, Runtime


@dataclass(frozen=True)
class Footprint:
    """In bytes."""

    weights: int
    page: int
    reserve: int  # whatever the sizes of the step and the pool; with the adapters' slots
    step_token: int  # activations, for each token of the largest step
    logit_row: int

    @classmethod
    def of(cls, model: Model, shard: Shard, itemsize: int, runtime: Runtime, options: Options) -> Self:
        config, spec, multiple = model.config, shard.attention(model.attentions[0]), runtime.width_multiple
        head = _padded(spec.head_dim, multiple)
        # Joining the ranks' shares of the logits, or capping them, makes two more copies.
        copies = runtime.logit_copies + 2 * bool(shard.ranks > 1 or model.logit_cap)
        widest = max(_mlp_width(layer, model, shard) for layer in model.table.layers)
        width = 4 * config.hidden_size + 2 * (spec.query_heads + 2 * spec.kv_heads) * head + widest
        # See page_elements in the CPU's layout for the odd count.
        heads = len(model.attentions) * spec.kv_heads | (multiple > 1)
        weights, room = list(model.table.distinct()), AdapterRoom.of(options)
        slots = sum(room.slot_width(w) * sum(shard.fused_shape(w.parts)) for w in weights) * room.slots * itemsize
        # A large step expands one quantised matrix at a time, by way of wider numbers.
        expanded = max((math.prod(shard.fused_shape(w.parts)[-2:]) for w in weights if w.coding), default=0)
        states = runtime.page_size * _padded(model.state_width, multiple) * itemsize * (not model.recalls_states)
        width += 2 * len(model.taps) * config.hidden_size
        entry = 2 * head + model.label_count + head * bool(model.label_count and runtime.repeats_sparse_keys)
        scores = 3 * SPARSE_SCORE_BYTES // 2 * bool(model.label_count and not runtime.is_shared)
        return cls(
            weights=sum(weight_bytes(weight, shard, itemsize, multiple) for weight in weights),
            page=heads * runtime.page_size * entry * (1 if options.has_8_bit_kv else itemsize) + states,
            reserve=runtime.reserve_bytes + slots + scores + expanded * itemsize * runtime.expanded_copies,
            step_token=(width + bool(room.slots) * max(3 * room.slots * room.rank, widest))
            * (runtime.activation_bytes or itemsize),
            logit_row=copies * (config.hidden_size if model.embeds else config.logit_count) * 4,
        )

    def beside(self, draft: "Footprint", shares_kv: bool) -> "Footprint":
        """With a draft's, whose graphs and libraries take a fraction of what the model's do."""
        return Footprint(
            self.weights + draft.weights,
            self.page + draft.page * (not shares_kv),
            self.reserve + draft.reserve // 8,
            self.step_token + draft.step_token,
            self.logit_row + draft.logit_row,
        )

    def activations(self, step_tokens: int, logit_rows: int) -> int:
        """All that is neither weights nor KV, at its peak."""
        return self.reserve + step_tokens * self.step_token + logit_rows * self.logit_row


def weight_bytes(weight: Weight, shard: Shard, itemsize: int, multiple: int = 1) -> int:
    if weight.role is Role.SCALE:
        return 4 * _padded(shard.fused_shape(weight.parts)[0], multiple)
    *stack, outputs, inputs = shard.fused_shape(weight.parts)
    outputs = _padded(outputs, multiple * (2 if weight.role is Role.GATED else 1))
    coding = shard.coding(weight)
    row = coding.row_bytes(inputs) if coding else _padded(inputs, multiple) * itemsize
    order = 4 * inputs if coding and coding.is_reordered else 0
    return math.prod(stack) * (outputs * (row + 4 * bool(weight.biases)) + order)


def _mlp_width(layer: dict[str, Weight], model: Model, shard: Shard) -> int:
    """Gates, ups and their products; and for each chosen expert, its copy of the input and its output too."""
    width = 0
    for weight in layer.values():
        if weight.role is Role.GATED:
            *stack, outputs, inputs = shard.fused_shape(weight.parts)
            width += (
                model.routing.chosen * (outputs * 3 // 2 + 2 * inputs) if stack and model.routing else outputs * 3 // 2
            )
    return width


def _padded(size: int, multiple: int) -> int:
    return size + -size % multiple
