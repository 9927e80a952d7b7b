"""GGUF files from the gguf package's writer, names and quantisers, made from folders that transformers saved."""

import json
import re
import zlib
from collections import defaultdict

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Kind
from safetensors.numpy import load_file, save_file

from tests.support.checkpoints import save_model

ARCHITECTURES = {
    "llama": "llama",
    "mixtral": "llama",
    "qwen2": "qwen2",
    "qwen3": "qwen3",
    "qwen3_moe": "qwen3moe",
    "gemma3_text": "gemma3",
}
# The package cannot quantise to these, so blocks are random but for their float16 steps, which are at these bytes.
STEPS = {
    Kind.Q2_K: (80, 82),
    Kind.Q3_K: (108,),
    Kind.Q4_K: (0, 2),
    Kind.Q5_K: (0, 2),
    Kind.Q6_K: (208,),
    Kind.IQ4_NL: (0,),
}


def quantise(name, values, kind):
    if kind not in STEPS:
        return gguf.quantize(values, kind)
    weights, size = gguf.GGML_QUANT_SIZES[kind]
    blocks = np.random.default_rng(zlib.crc32(name.encode())).integers(0, 256, (values.size // weights, size), np.uint8)

    def with_steps(*steps):
        for place, step in zip(STEPS[kind], steps, strict=False):
            blocks[:, place : place + 2] = np.array([step], np.float16).view(np.uint8)
        return gguf.dequantize(blocks, kind)

    lowering = with_steps(1, 0).mean() / -with_steps(0, 1).mean() if len(STEPS[kind]) > 1 else 0
    step = values.std() / with_steps(1, lowering).std()
    with_steps(step, step * lowering)
    return blocks.reshape(*values.shape[:-1], -1)


def save_gguf(folder, file, kind_of=lambda name: Kind.F32, extra=lambda writer: None, **splitting):
    """Also rewrites the folder's weights as the gguf package expands them, so that it is the file's twin."""
    config, tensors = json.loads((folder / "config.json").read_text()), load_file(folder / "model.safetensors")
    architecture = ARCHITECTURES[config["model_type"]]
    writer = gguf.GGUFWriter(file, architecture, **splitting)
    _add_keys(writer, config)
    _add_tokenizer(writer, folder, config["vocab_size"])
    extra(writer)
    known = {name: arch for arch, name in gguf.MODEL_ARCH_NAMES.items()}
    names, stacks = gguf.get_tensor_name_map(known[architecture], config["num_hidden_layers"]), defaultdict(dict)
    for name in tensors:
        expert = re.search(r"experts\.(\d+)", name)
        merged = re.sub(r"experts\.\d+", "experts", name)
        merged = re.sub(r"model\.(layers.*)block_sparse_moe\.experts", r"\1feed_forward.experts", merged)
        stacks[names.get_name(merged, (".weight", ".bias"))][int(expert[1]) if expert else None] = name
    for name, members in stacks.items():
        values = np.stack([tensors[members[place]] for place in sorted(members)])
        rows, offset = np.arange(values.shape[1]), architecture == "gemma3" and "norm" in name
        if architecture == "llama" and re.search(r"attn_[qk]\.", name):
            rows = rows.reshape(-1, 2, config["head_dim"] // 2).swapaxes(1, 2).ravel()
        kind = kind_of(name) if values.ndim > 2 and "gate_inp" not in name else Kind.F32
        data = quantise(name, np.ascontiguousarray(values[:, rows]) + np.float32(offset), kind)
        for place, expanded in zip(sorted(members), gguf.dequantize(data, kind), strict=True):
            tensors[members[place]] = np.ascontiguousarray(expanded[rows.argsort()]) - np.float32(offset)
        writer.add_tensor(name, data[0] if None in members else data, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return file


def _add_keys(writer, config):
    rope = config["rope_parameters"].get("full_attention", config["rope_parameters"])
    for add, value in (
        (writer.add_block_count, config["num_hidden_layers"]),
        (writer.add_context_length, config["max_position_embeddings"]),
        (writer.add_embedding_length, config["hidden_size"]),
        (writer.add_feed_forward_length, config["intermediate_size"]),
        (writer.add_head_count, config["num_attention_heads"]),
        (writer.add_head_count_kv, config["num_key_value_heads"]),
        (writer.add_key_length, config["head_dim"]),
        (writer.add_layer_norm_rms_eps, config["rms_norm_eps"]),
        (writer.add_rope_freq_base, rope["rope_theta"]),
        (writer.add_sliding_window, config.get("sliding_window")),
        (writer.add_expert_count, config.get("num_local_experts") or config.get("num_experts")),
        (writer.add_expert_used_count, config.get("num_experts_per_tok")),
        (writer.add_expert_feed_forward_length, config.get("moe_intermediate_size")),
    ):
        if value:
            add(value)


def _add_tokenizer(writer, folder, size):
    if not (folder / "tokenizer.json").exists():
        return
    saved = json.loads((folder / "tokenizer.json").read_text())
    model, added = saved["model"], {token["id"]: token for token in saved["added_tokens"]}
    texts = {id_: text for text, id_ in model["vocab"].items()} | {
        id_: token["content"] for id_, token in added.items()
    }

    def kind(id_):
        if id_ in added:
            return gguf.TokenType.CONTROL if added[id_]["special"] else gguf.TokenType.USER_DEFINED
        if id_ not in texts:
            return gguf.TokenType.UNUSED
        return gguf.TokenType.BYTE if model["byte_fallback"] and texts[id_].startswith("<0x") else gguf.TokenType.NORMAL

    writer.add_tokenizer_model("llama" if model["byte_fallback"] else "gpt2")
    writer.add_token_list([texts.get(id_, f"[PAD{id_}]") for id_ in range(size)])
    writer.add_token_types([kind(id_) for id_ in range(size)])
    if model["byte_fallback"]:
        writer.add_token_scores([-float(id_) for id_ in range(size)])
    else:
        writer.add_tokenizer_pre("smollm")
    gguf.SpecialVocab(folder, load_merges=not model["byte_fallback"]).add_to_gguf(writer)


def save_mixed_gguf(folder):
    """Between them: every plane of bits, both sizes of group, zeros, and parts of two types that are fused."""
    kinds = {"attn_q": Kind.Q4_0, "attn_k": Kind.Q4_0, "attn_v": Kind.Q6_K, "attn_output": Kind.Q3_K}
    save_model(folder, hidden_size=256, intermediate_size=256, num_attention_heads=8, tie_word_embeddings=True)
    return save_gguf(folder, folder / "mixed.gguf", lambda name: kinds.get(name.split(".")[-2], Kind.Q5_K))
