"""Qwen2 is Llama with biases on q, k and v. Qwen3 has norms on q and k instead."""

from headrace.models.config import Count, DecoderConfig, LayerType, is_sliding
from headrace.models.llama import Llama


class Qwen2Config(DecoderConfig, kw_only=True):
    max_position_embeddings: Count = 32_768
    use_sliding_window: bool = False
    sliding_window: Count | None = 4096
    max_window_layers: int = 28  # despite its name, the first layer that slides
    layer_types: list[LayerType] | None = None

    def window(self, layer: int) -> int | None:
        if not self.use_sliding_window:
            return None
        slides = is_sliding(self.layer_types, layer) if self.layer_types else layer >= self.max_window_layers
        return self.sliding_window if slides else None


class Qwen3Config(Qwen2Config, kw_only=True):
    head_dim: Count | None = 128


class Qwen2(Llama):
    config_type = Qwen2Config
    qkv_bias = True


class Qwen3(Llama):
    config_type = Qwen3Config
    head_norms = True
