"""What every model is: a config, a weight table, and a function over ops."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from functools import cached_property
from types import MappingProxyType
from typing import Any, ClassVar

import msgspec
import numpy as np
from numpy.typing import NDArray

from headrace.models.config import DecoderConfig
from headrace.models.ops import KV, Attention, Loaded, Ops, Routing, StepInputs, Tensor, Weights
from headrace.models.sharding import Shard
from headrace.models.weights import Axis, Table, Weight, linear, scale


class Model(ABC):
    """An embedding, a stack of blocks, a norm and a head. A family supplies the block and its weights."""

    config_type: ClassVar[type[DecoderConfig]] = DecoderConfig
    norm_offset: ClassVar[float] = 0.0
    embedding_scale = logit_scale = 1.0
    logit_cap: float | None = None
    routing: Routing | None = None  # of a mixture of experts
    embeds = False  # whether it gives hidden states, and has no head
    heavy_channels: NDArray[np.int32] | None = None  # see models.sparsity
    # Between a model and its draft
    borrowed: Mapping[str, Weight] = MappingProxyType({})  # outer weights that the other has loaded
    state_width = 0  # of a row that is kept at each slot, in a last entry of `kv`; 0 for none
    taps: tuple[int, ...] = ()  # the layers whose inputs make that row; with none it is the last norm's output
    recalls_states = False
    shares_kv = False

    def __init__(self, raw_config: dict[str, Any]) -> None:
        self.config = config = msgspec.convert(raw_config, self.config_type)
        self.hidden = Axis("hidden", config.hidden_size)
        self.attentions = [
            Attention(
                config.num_attention_heads,
                config.kv_heads,
                config.head_size,
                config.attention_scale,
                config.rope(layer),
                config.window(layer),
                config.rms_norm_eps,
            )
            for layer in range(config.num_hidden_layers)
        ]
        self.activation = config.activation

    @abstractmethod
    def layer_weights(self, layer: int, prefix: str) -> dict[str, Weight]: ...

    @abstractmethod
    def block(
        self, ops: Ops, w: Weights, x: Tensor, kv: KV, step: StepInputs, spec: Attention
    ) -> tuple[Tensor, KV]: ...

    @property
    def max_positions(self) -> int:
        return max(self.config.max_position_embeddings, *(spec.rope.reach for spec in self.attentions))

    @property
    def label_count(self) -> int:
        return 0 if self.heavy_channels is None else self.heavy_channels.shape[-1]

    @cached_property
    def table(self) -> Table[Weight]:
        vocab = Axis("vocab", self.config.vocab_size)
        embedding = linear({"model.embed_tokens": vocab}, self.hidden)
        outer = {"embedding": embedding, "norm": scale("model.norm", self.hidden, self.norm_offset)}
        if not self.embeds:
            outer["head"] = embedding if self.config.tie_word_embeddings else linear({"lm_head": vocab}, self.hidden)
        return Table(outer, [self.layer_weights(i, f"model.layers.{i}") for i in range(len(self.attentions))])

    @property
    def whole_table(self) -> Table[Weight]:
        return Table(self.table.outer | dict(self.borrowed), self.table.layers)

    def shard(self, rank: int = 0, ranks: int = 1, expert_groups: int = 1) -> Shard:
        groups = (weight.coding.group for layer in self.table.layers for weight in layer.values() if weight.coding)
        return Shard(self.config, rank, ranks, expert_groups, max(groups, default=None))

    def table_name(self, stored_name: str) -> str | None:
        """The table's name for a checkpoint's tensor, or None for one that this model has no use for."""
        is_spare_head = stored_name.startswith("lm_head.") and (self.config.tie_word_embeddings or self.embeds)
        if is_spare_head or stored_name.endswith("rotary_emb.inv_freq"):
            return None
        is_bare = stored_name.startswith(("layers.", "embed_tokens.", "norm."))  # saved without a head
        return f"model.{stored_name}" if is_bare else stored_name

    def forward(self, ops: Ops, weights: Table[Loaded], kv: Sequence[KV], step: StepInputs) -> tuple[Tensor, list[KV]]:
        """The residual stream after the last block."""
        x = ops.embed(step, weights.outer["embedding"], self.embedding_scale)
        written, tapped = [], {}
        for layer, (layer_weights, layer_kv, spec) in enumerate(zip(weights.layers, kv, self.attentions, strict=False)):
            if layer in self.taps:
                tapped[layer] = ops.copy(x)
            x, layer_kv = self.block(ops, layer_weights, x, layer_kv, step, spec)
            written.append(layer_kv)
        if self.taps:
            features = ops.join(*(tapped.get(layer, x) for layer in self.taps))
            written.append(ops.remember(ops.linear(features, weights.outer["fc"]), kv[-1], step))
        elif self.state_width:
            written.append(ops.remember(ops.states(x, weights.outer["norm"], self.config.rms_norm_eps), kv[-1], step))
        return x, written

    def head(self, ops: Ops, weights: Table[Loaded], x: Tensor) -> Tensor:
        """Logits of the rows that a back end picks from `forward`, in slices if they are many. Or their states."""
        if self.embeds:
            return ops.states(x, weights.outer["norm"], self.config.rms_norm_eps)
        h = ops.norm(x, weights.outer["norm"], self.config.rms_norm_eps)
        return ops.logits(h, weights.outer["head"], self.logit_cap, self.logit_scale)
