#!/usr/bin/env python3
"""Time a mixture of experts at Qwen3-30B-A3B's shapes, through the whole engine, on dummy weights.

One stream is set beside the bandwidth, and prompts beside a dense model with as many active parameters.
"""

import argparse
import json
import statistics
import tempfile
import time
from pathlib import Path

import numpy as np

import headrace
from headrace.backends.choice import choose_rig
from headrace.models import build_model
from headrace.options import Options
from headrace.plan.hardware import listed_rates, measure_rates
from headrace.worker import set_up

QWEN3_30B = {
    "architectures": ["Qwen3MoeForCausalLM"],
    "vocab_size": 151_936,
    "hidden_size": 2048,
    "intermediate_size": 6144,
    "moe_intermediate_size": 768,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "norm_topk_prob": True,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "head_dim": 128,
    "torch_dtype": "bfloat16",
}
DUMMY = {"load_format": "dummy", "skip_tokenizer_init": True, "speculative_algorithm": "NONE"}
PROMPT_TOKENS, REPLY_TOKENS, ROUNDS = 512, 128, 3


def rate(engine: headrace.Engine, prompts: int, length: int, new_tokens: int) -> float:
    """Of the prompts' tokens or of the replies', whichever are more."""
    rates, params = [], {"temperature": 0, "max_new_tokens": new_tokens, "ignore_eos": True}
    for seed in range(ROUNDS):
        ids = np.random.default_rng(seed).integers(QWEN3_30B["vocab_size"], size=(prompts, length)).tolist()
        began = time.perf_counter()
        engine.generate(input_ids=ids, sampling_params=params)
        rates.append(prompts * max(length, new_tokens) / (time.perf_counter() - began))
    return statistics.median(rates)


def bandwidth(folder: str, device_name: str) -> float:
    if rates := listed_rates(device_name, 2):
        return rates.bandwidth
    rig = choose_rig(set_up(Options(folder, **DUMMY), Path(folder)))
    return measure_rates(2, rig.memory()[1], rig.product).bandwidth


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--layers", type=int, default=48, help="each takes 1.25 GB")
    config = QWEN3_30B | {"num_hidden_layers": parser.parse_args().layers}
    dense = config | {"decoder_sparse_step": 1000}
    table = build_model(dense).table
    read = [table.outer["head"], *(weight for layer in table.layers for weight in layer.values())]
    active_bytes = 2 * sum(np.prod(part.shape) for weight in read for part in weight.parts)
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(config))
        with headrace.Engine(folder, **DUMMY) as engine:
            info = engine.get_server_info()
            prompts = 2 * info["chunked_prefill_size"] // PROMPT_TOKENS
            mixed, one_stream = rate(engine, prompts, PROMPT_TOKENS, 1), rate(engine, 1, 1, REPLY_TOKENS)
            limit = bandwidth(folder, info["device_name"]) / active_bytes
        print(
            f"one stream {one_stream:.1f} tok/s: {one_stream / limit:.0%} of the bandwidth's {limit:.1f} (target 80%)"
        )
        Path(folder, "config.json").write_text(json.dumps(dense))
        with headrace.Engine(folder, **DUMMY) as engine:
            plain = rate(engine, prompts, PROMPT_TOKENS, 1)
        print(f"prompts {mixed:.0f} tok/s: {mixed / plain:.0%} of the dense model's {plain:.0f} (target 70%)")


if __name__ == "__main__":
    main()
