"""Gemma 3's text model: norms on both sides of each half-block, and sliding layers with a RoPE of their own."""

import math
import re
from typing import Any

from headrace.models.config import Count, DecoderConfig, LayerType, activation_named, is_sliding
from headrace.models.llama import Llama
from headrace.models.ops import KV, Activation, Attention, Ops, StepInputs, Tensor, Weights
from headrace.models.rope import Positive, Rope
from headrace.models.weights import Weight, scale


class Gemma3Config(DecoderConfig, kw_only=True):
    # The published multimodal configs leave out every key that has its default.
    vocab_size: Count = 262_208
    num_attention_heads: Count = 8
    num_key_value_heads: Count | None = 4
    head_dim: Count | None = 256
    max_position_embeddings: Count = 131_072
    tie_word_embeddings: bool = True
    hidden_activation: str = "gelu_pytorch_tanh"
    query_pre_attn_scalar: Positive = 256
    sliding_window: Count | None = 4096
    sliding_window_pattern: Count = 6
    layer_types: list[LayerType] | None = None
    rope_local_base_freq: float | None = None
    final_logit_softcapping: Positive | None = None
    attn_logit_softcapping: None = None
    use_bidirectional_attention: bool | None = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.use_bidirectional_attention:
            raise ValueError("use_bidirectional_attention is set, and attention in both directions is not supported")

    @property
    def activation(self) -> Activation:
        return activation_named(self.hidden_activation)

    @property
    def attention_scale(self) -> float:
        return float(self.query_pre_attn_scalar**-0.5)

    def _slides(self, layer: int) -> bool:
        return (
            is_sliding(self.layer_types, layer) if self.layer_types else (layer + 1) % self.sliding_window_pattern > 0
        )

    def window(self, layer: int) -> int | None:
        return self.sliding_window if self._slides(layer) else None

    def rope(self, layer: int) -> Rope:
        newer = self.rope_parameters or {}
        if self._slides(layer):
            return self._rope(10_000.0, newer.get("sliding_attention"), self.rope_local_base_freq, None)
        return self._rope(1_000_000.0, newer.get("full_attention"), self.rope_theta, self.rope_scaling)


class Gemma3(Llama):
    config_type = Gemma3Config
    config: Gemma3Config
    norm_offset = 1.0
    head_norms = True

    def __init__(self, raw_config: dict[str, Any]) -> None:
        super().__init__(raw_config)
        self.embedding_scale = math.sqrt(self.config.hidden_size)
        self.logit_cap = self.config.final_logit_softcapping

    def layer_weights(self, layer: int, prefix: str) -> dict[str, Weight]:
        norms = {
            "attention_output_norm": "post_attention_layernorm",
            "mlp_norm": "pre_feedforward_layernorm",
            "mlp_output_norm": "post_feedforward_layernorm",
        }
        own = {name: scale(f"{prefix}.{module}", self.hidden, self.norm_offset) for name, module in norms.items()}
        return super().layer_weights(layer, prefix) | own

    def block(self, ops: Ops, w: Weights, x: Tensor, kv: KV, step: StepInputs, spec: Attention) -> tuple[Tensor, KV]:
        eps = self.config.rms_norm_eps
        qkv = ops.linear(ops.norm(x, w["attention_norm"], eps), w["qkv"])
        h, kv = ops.attention(qkv, kv, step, spec, w["q_norm"], w["k_norm"])
        x = ops.add_normed_linear(x, h, w["out"], w["attention_output_norm"], eps)
        h = ops.gated_linear(ops.norm(x, w["mlp_norm"], eps), w["gate_up"], self.activation)
        return ops.add_normed_linear(x, h, w["down"], w["mlp_output_norm"], eps), kv


class Gemma3Multimodal(Gemma3):
    """The larger checkpoints, of which the text model is served and the vision tower is left on disk."""

    def __init__(self, raw_config: dict[str, Any]) -> None:
        # Keys at the top level are the user's overrides, but for the tie, which transformers saves there.
        super().__init__((raw_config.get("text_config") or {}) | raw_config)

    def table_name(self, stored_name: str) -> str | None:
        if re.match(r"(model\.)?(vision_tower|multi_modal_projector)\.", stored_name):
            return None
        name = stored_name.replace("model.language_model.", "model.", 1).removeprefix("language_model.")
        return super().table_name(name)
