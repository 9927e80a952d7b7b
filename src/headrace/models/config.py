"""The keys of config.json that the decoder families share, in both the older and the newer spellings."""

from typing import Annotated, Any, Literal

import msgspec

from headrace.errors import InputError
from headrace.models.ops import Activation
from headrace.models.rope import Rope, read_rope

Count = Annotated[int, msgspec.Meta(gt=0)]
LayerType = Literal["full_attention", "sliding_attention"]

_ACTIVATIONS: dict[str, Activation] = {
    "silu": "silu",
    "swish": "silu",
    "gelu_pytorch_tanh": "gelu_tanh",
    "gelu_new": "gelu_tanh",
}


class DecoderConfig(msgspec.Struct, kw_only=True):
    """Defaults are those that transformers gives Llama. Other families override what differs."""

    vocab_size: Count
    hidden_size: Count
    intermediate_size: Count
    num_hidden_layers: Count
    num_attention_heads: Count
    num_key_value_heads: Count | None = None
    head_dim: Count | None = None
    max_position_embeddings: Count = 2048
    rms_norm_eps: float = 1e-6
    hidden_act: str = "silu"
    tie_word_embeddings: bool = False
    attention_bias: bool = False
    mlp_bias: bool = False
    rope_theta: float | None = None
    rope_scaling: dict[str, Any] | None = None
    rope_parameters: dict[str, Any] | None = None
    partial_rotary_factor: float = 1.0
    is_causal: bool = True

    def __post_init__(self) -> None:
        if self.num_attention_heads % self.kv_heads:
            raise ValueError("num_attention_heads must be a multiple of num_key_value_heads")
        if not self.is_causal:
            raise ValueError("is_causal is false, and attention in both directions is not supported")

    @property
    def kv_heads(self) -> int:
        return self.num_key_value_heads or self.num_attention_heads

    @property
    def logit_count(self) -> int:
        return self.vocab_size

    @property
    def head_size(self) -> int:
        return self.head_dim or self.hidden_size // self.num_attention_heads

    @property
    def activation(self) -> Activation:
        return activation_named(self.hidden_act)

    @property
    def attention_scale(self) -> float:
        return float(self.head_size**-0.5)

    def window(self, layer: int) -> int | None:
        return None

    def rope(self, layer: int) -> Rope:
        return self._rope(10_000.0, self.rope_parameters, self.rope_theta, self.rope_scaling)

    def _rope(
        self, default_theta: float, newer: dict[str, Any] | None, theta: float | None, scaling: dict[str, Any] | None
    ) -> Rope:
        # The older keys win: beside `rope_parameters` they can only come from a user's override.
        parameters = {"rope_theta": default_theta, "partial_rotary_factor": self.partial_rotary_factor, **(newer or {})}
        if theta is not None:
            parameters["rope_theta"] = theta
        if scaling:
            parameters |= {"rope_type": None, **scaling}
        return read_rope(parameters, self.head_size, self.max_position_embeddings)


def activation_named(name: str) -> Activation:
    if name not in _ACTIVATIONS:
        raise InputError(f"Activation {name!r} is not supported; {', '.join(_ACTIVATIONS)} are.")
    return _ACTIVATIONS[name]


def check_routing(experts: int, chosen: int) -> None:
    if chosen > experts:
        raise ValueError(f"num_experts_per_tok is {chosen}, and there are only {experts} experts")


def is_sliding(layer_types: list[LayerType], layer: int) -> bool:
    if layer >= len(layer_types):
        raise InputError(f"config.json lists {len(layer_types)} layer_types, fewer than num_hidden_layers.")
    return layer_types[layer] == "sliding_attention"
