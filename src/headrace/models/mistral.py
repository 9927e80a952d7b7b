"""Mistral: Llama with an optional sliding window on every layer."""

from headrace.models.config import Count, DecoderConfig
from headrace.models.llama import Llama


class MistralConfig(DecoderConfig, kw_only=True):
    num_key_value_heads: Count | None = 8
    max_position_embeddings: Count = 131_072
    sliding_window: Count | None = 4096

    def window(self, layer: int) -> int | None:
        return self.sliding_window


class Mistral(Llama):
    config_type = MistralConfig
