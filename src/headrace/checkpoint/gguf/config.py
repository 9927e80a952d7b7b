"""A GGUF file's keys, as the config.json that they were made from."""

from typing import Any

import numpy as np

from headrace.checkpoint.gguf.header import Header
from headrace.errors import InputError

_FAMILIES = {"llama": "Llama", "qwen2": "Qwen2", "qwen3": "Qwen3", "qwen3moe": "Qwen3Moe", "gemma3": "Gemma3"}
_KEYS = {
    "num_hidden_layers": "block_count",
    "max_position_embeddings": "context_length",
    "hidden_size": "embedding_length",
    "intermediate_size": "feed_forward_length",
    "moe_intermediate_size": "expert_feed_forward_length",
    "num_local_experts": "expert_count",
    "num_experts_per_tok": "expert_used_count",
    "num_attention_heads": "attention.head_count",
    "num_key_value_heads": "attention.head_count_kv",
    "head_dim": "attention.key_length",
    "rms_norm_eps": "attention.layer_norm_rms_epsilon",
    "sliding_window": "attention.sliding_window",
    "rope_theta": "rope.freq_base",
    "rope_local_base_freq": "rope.freq_base_swa",
    "final_logit_softcapping": "final_logit_softcapping",
}
_SCALING_KEYS = {
    "rope_type": "type",
    "factor": "factor",
    "original_max_position_embeddings": "original_context_length",
    "attention_factor": "yarn_attn_factor",
    "beta_fast": "yarn_beta_fast",
    "beta_slow": "yarn_beta_slow",
}
_POOLINGS = {1: "mean", 2: "cls", 3: "lasttoken"}
# A file names one end, where generation_config.json often had several.
_TURN_ENDS = {"<|eot_id|>", "<|eom_id|>", "<|end_of_text|>", "<|im_end|>", "<|endoftext|>", "<end_of_turn>", "<eos>"}
_GEMMA_27B_LAYERS = 62


def config_of(header: Header) -> dict[str, Any]:
    architecture = header.keys.get("general.architecture")
    if not isinstance(architecture, str) or architecture not in _FAMILIES:
        raise InputError(f"{header.file} holds a {architecture}, and only these are supported: {', '.join(_FAMILIES)}.")
    if "token_embd.weight" not in header.tensors:
        raise InputError(f"{header.file} has no tensor token_embd.weight, so it is not a whole model.")
    own = {key.removeprefix(f"{architecture}."): value for key, value in header.keys.items()}
    config = {name: own[key] for name, key in _KEYS.items() if own.get(key)}
    family = "Mixtral" if architecture == "llama" and "num_local_experts" in config else _FAMILIES[architecture]
    config |= {
        "architectures": [f"{family}ForCausalLM"],
        "model_type": architecture,
        "vocab_size": header.tensors["token_embd.weight"].shape[0],
        "tie_word_embeddings": "output.weight" not in header.tensors,
        "attention_bias": "blk.0.attn_output.bias" in header.tensors,
        "mlp_bias": "blk.0.ffn_down.bias" in header.tensors,
        "norm_topk_prob": True,
        "rope_scaling": _rope_scaling(header, own),
        "eos_token_id": _end_ids(header),
        "is_causal": own.get("attention.causal", True),
        "pooling_mode": _POOLINGS.get(own.get("pooling_type", 0)),
    }
    try:
        head = config.setdefault("head_dim", width := config["hidden_size"] // config["num_attention_heads"])
        config["partial_rotary_factor"] = own.get("rope.dimension_count", head) / head
    except (KeyError, TypeError):
        raise InputError(f"{header.file} does not give one embedding_length and one head_count.") from None
    if architecture == "gemma3":  # the file does not say, and llama.cpp goes by the depth too
        config["query_pre_attn_scalar"] = width if config.get("num_hidden_layers") == _GEMMA_27B_LAYERS else head
        config["sliding_window_pattern"] = own.get(
            "attention.sliding_window_pattern", 6 if "sliding_window" in config else 1
        )
    return config


def _rope_scaling(header: Header, own: dict[str, Any]) -> dict[str, Any] | None:
    if divisors := header.tensors.get("rope_freqs.weight"):  # all that is left of Llama 3's scaling
        return {"rope_type": "divided", "divisors": divisors.rows.read().view(np.float32).ravel().tolist()}
    scaling = {name: own.get(f"rope.scaling.{key}") for name, key in _SCALING_KEYS.items()}
    if scaling["rope_type"] == "none" or not scaling["factor"]:
        return None
    return scaling | {"rope_type": scaling["rope_type"] or "linear"}


def _end_ids(header: Header) -> list[int]:
    named = [header.keys.get(f"tokenizer.ggml.{name}_token_id") for name in ("eos", "eot", "eom")]
    tokens, kinds = (header.keys.get(f"tokenizer.ggml.{name}") or () for name in ("tokens", "token_type"))
    # A vocabulary may hold the same text as an ordinary token, which is of type 1.
    usual = [
        id_ for id_, (text, kind) in enumerate(zip(tokens, kinds, strict=False)) if kind != 1 and text in _TURN_ENDS
    ]
    return sorted({id_ for id_ in named + usual if isinstance(id_, int)})
