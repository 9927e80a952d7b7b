"""EAGLE heads: one layer that reads a token and the state that came before it, and guesses the token after.

A token's entry is kept at the token's own slot, one later than in the papers. It then depends on nothing after that
token, so cached prefixes hold for it too. The first token has no state before it, and its entry is never read.
"""

import dataclasses
from collections.abc import Collection, Sequence
from functools import cached_property
from typing import Any, Literal

import msgspec

from headrace.errors import InputError
from headrace.models.base import Model
from headrace.models.config import Count, DecoderConfig
from headrace.models.llama import Llama
from headrace.models.ops import KV, Loaded, Ops, StepInputs, Tensor, Weights
from headrace.models.weights import Axis, Table, Weight, linear, scale

_LAYER = "model.layers.0"


def usual_taps(depth: int) -> tuple[int, ...]:
    """The layers whose inputs EAGLE-3 reads."""
    return 2, depth // 2, depth - 3


class _Features(msgspec.Struct):
    eagle_aux_hidden_state_layer_ids: list[int] | None = None  # of the layers' outputs
    use_aux_hidden_state: Literal[True] = True


class EagleConfig(DecoderConfig, kw_only=True):
    num_hidden_layers: Literal[1] = 1
    draft_vocab_size: Count | None = None
    target_hidden_size: Count | None = None
    eagle_config: _Features | None = None
    norm_before_fc: Literal[False] = False
    norm_before_residual: Literal[False] = False
    fc_norm: Literal[False] = False
    use_aux_norm: Literal[False] = False
    norm_output: Literal[False] = False

    @property
    def logit_count(self) -> int:
        return self.draft_vocab_size or self.vocab_size


class Eagle(Llama):
    """Versions 1 and 2, whose states are the model's after its last norm."""

    config_type = EagleConfig
    config: EagleConfig
    recalls_states = True

    def __init__(self, raw_config: dict[str, Any], target: Model, stored: Collection[str]) -> None:
        """`stored` are the names in the checkpoint. The target learns here which states it is to keep."""
        super().__init__(raw_config)
        self.attentions = [dataclasses.replace(spec, first_entry=1) for spec in self.attentions]
        self._stored = {self.table_name(name) for name in stored}
        self.qkv_bias = f"{_LAYER}.self_attn.q_proj.bias" in self._stored and not self.config.attention_bias
        self.logit_cap, self.logit_scale = target.logit_cap, target.logit_scale
        self.borrowed = {
            name: target.table.outer[name] for name in ("embedding", "head") if name not in self.table.outer
        }
        if "embedding" in self.borrowed:
            self.embedding_scale = target.embedding_scale
        own_width = self.config.hidden_size if self.borrowed else None
        widths = {own_width, self.config.target_hidden_size or self.config.hidden_size} - {None}
        if widths != {target.config.hidden_size} or self.config.vocab_size != target.config.vocab_size:
            raise InputError("The EAGLE head was made for a model with another hidden_size or vocab_size.")
        target.state_width = self.state_width = self.config.hidden_size

    @cached_property
    def table(self) -> Table[Weight]:
        layer = self.layer_weights(0, _LAYER)
        del layer["attention_norm"]
        return Table({"fc": linear({"fc": self.hidden}, self._times(2), bias="fc.bias" in self._stored)}, [layer])

    def table_name(self, stored_name: str) -> str | None:
        name = stored_name.removeprefix("model.").replace("midlayer.", "layers.0.", 1)
        is_spare = name in ("d2t", "t2d") or (type(self) is Eagle and name.startswith(("embed_tokens.", "lm_head.")))
        return None if is_spare else name if name.startswith("lm_head.") else super().table_name(name)

    def forward(self, ops: Ops, weights: Table[Loaded], kv: Sequence[KV], step: StepInputs) -> tuple[Tensor, list[KV]]:
        (w,), (own_kv, states), (spec,) = weights.layers, kv, self.attentions
        embedded = ops.embed(step, weights.outer["embedding"], self.embedding_scale)
        x, h = self._opening(ops, weights.outer, w, embedded, ops.recall(states, step))
        h, own_kv = ops.attention(ops.linear(h, w["qkv"]), own_kv, step, spec)
        x = ops.add_linear(x, h, w["out"])
        h = ops.gated_linear(ops.norm(x, w["mlp_norm"], self.config.rms_norm_eps), w["gate_up"], self.activation)
        x = ops.add_linear(x, h, w["down"])
        return x, [own_kv, ops.remember(x, states, step, is_guess=True)]

    def head(self, ops: Ops, weights: Table[Loaded], x: Tensor) -> Tensor:
        return ops.logits(ops.join(x), weights.outer["head"], self.logit_cap, self.logit_scale)

    def _opening(self, ops: Ops, outer: Weights, w: Weights, embedded: Tensor, before: Tensor) -> tuple[Tensor, Tensor]:
        """The residual stream, and the input of q, k and v."""
        x = ops.linear(ops.join(embedded, before), outer["fc"])
        return x, ops.join(x)

    def _times(self, count: int, width: int | None = None) -> Axis:
        return Axis("hidden", count * (width or self.config.hidden_size))


class Eagle3(Eagle):
    """Its states are made from the residual stream at three depths of the model, which applies `fc` itself."""

    def __init__(self, raw_config: dict[str, Any], target: Model, stored: Collection[str]) -> None:
        depth = len(target.attentions)
        named = (msgspec.convert(raw_config, EagleConfig).eagle_config or _Features()).eagle_aux_hidden_state_layer_ids
        self.taps_of_target = tuple(layer + 1 for layer in named) if named else usual_taps(depth)
        if not all(0 <= layer <= depth for layer in self.taps_of_target):
            raise InputError(f"The EAGLE head reads layers {self.taps_of_target}, and the model has {depth}.")
        super().__init__(raw_config, target, stored)
        target.taps, target.borrowed = self.taps_of_target, {"fc": self.table.outer["fc"]}

    @cached_property
    def table(self) -> Table[Weight]:
        config, layer = self.config, self.layer_weights(0, _LAYER)
        heads = {part.name.removesuffix(".weight"): part.axes[0] for part in layer["qkv"].parts}
        layer["qkv"] = linear(heads, self._times(2), bias=bool(layer["qkv"].biases))
        layer["state_norm"] = scale(f"{_LAYER}.hidden_norm", self.hidden)
        features = self._times(len(self.taps_of_target), config.target_hidden_size)
        outer = {
            "fc": linear({"fc": self.hidden}, features, "fc.bias" in self._stored),
            "norm": scale("model.norm", self.hidden),
        }
        if "model.embed_tokens.weight" in self._stored:
            outer["embedding"] = linear({"model.embed_tokens": Axis("vocab", config.vocab_size)}, self.hidden)
        if config.draft_vocab_size or "lm_head.weight" in self._stored:
            outer["head"] = linear({"lm_head": Axis("vocab", config.logit_count)}, self.hidden)
        return Table(outer, [layer])

    def head(self, ops: Ops, weights: Table[Loaded], x: Tensor) -> Tensor:
        return ops.logits(ops.norm(x, weights.outer["norm"], self.config.rms_norm_eps), weights.outer["head"])

    def _opening(self, ops: Ops, outer: Weights, w: Weights, embedded: Tensor, before: Tensor) -> tuple[Tensor, Tensor]:
        eps = self.config.rms_norm_eps
        return before, ops.join(
            ops.states(embedded, w["attention_norm"], eps), ops.states(before, w["state_norm"], eps)
        )
