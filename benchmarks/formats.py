#!/usr/bin/env python3
"""Time quantised models beside llama.cpp and give their perplexity, or time a batch of adapters.

python benchmarks/formats.py quantised TEXT MODEL[@QUANTIZATION]... [--llama-bench PATH]
python benchmarks/formats.py adapters MODEL
"""

import argparse
import json
import statistics
import subprocess
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
from safetensors.numpy import save_file

import headrace
from headrace.frontend.sources import fetch_sources
from headrace.models.adapters import AdapterRoom
from headrace.options import Options

ROUNDS = 5
ADAPTERS, RANK = 8, 16
FLAGS: dict[str, Any] = {"disable_radix_cache": True, "speculative_algorithm": "NONE"}


def rate(engine: headrace.Engine, streams: int, prompt: int, new: int, **fields: Any) -> float:
    """Of the new tokens, or of the prompts' if there is only one new."""
    prompts = np.random.default_rng(0).integers(1000, size=(streams, prompt)).tolist()
    began = time.perf_counter()
    engine.generate(None, {"temperature": 0, "max_new_tokens": new, "ignore_eos": True}, prompts, **fields)
    return streams * (new if new > 1 else prompt) / (time.perf_counter() - began)


def perplexity(engine: headrace.Engine, text: str) -> float:
    parts = [text[start : start + 2000] for start in range(0, 40_000, 10_000)]
    replies = engine.generate(parts, {"max_new_tokens": 0}, return_logprob=True, logprob_start_len=0)
    return float(np.exp(-np.mean([entry[0] for r in replies for entry in r["meta_info"]["input_token_logprobs"][1:]])))


def quantised(args: argparse.Namespace) -> None:
    text = " ".join(args.text.read_text().split())
    for model in args.models:
        path, _, quantization = model.partition("@")
        flags = {"kv_cache_dtype": "fp8"} if quantization == "kv" else {"quantization": quantization or None}
        with headrace.Engine(path, **FLAGS | flags) as engine:
            info, loss = engine.get_server_info(), perplexity(engine, text)
            ours = [statistics.median(rate(engine, 1, *work) for _ in range(ROUNDS)) for work in ((512, 1), (1, 128))]
        line = f"{Path(model).name:28} {sum(info['weights_bytes_per_device']) / 1e6:5.0f} MB  perplexity {loss:.3f}"
        line += f"  prompt {ours[0]:5.0f}  decode {ours[1]:4.0f}"
        if args.llama_bench and path.endswith(".gguf"):
            command = [args.llama_bench, "-m", path, "-t", str(info["threads"]), "-o", "json"]
            theirs = [row["avg_ts"] for row in json.loads(subprocess.run(command, capture_output=True).stdout)]
            line += "".join(
                f"  {own / other:.2f}x llama.cpp's {other:.0f}" for own, other in zip(ours, theirs, strict=True)
            )
        print(line, flush=True)


def save_adapter(folder: Path, model: str, seed: int) -> str:
    """On every projection."""
    table, generator = fetch_sources(Options(model)).model.table, np.random.default_rng(seed)
    tensors = {
        part.name.replace("weight", f"lora_{factor}.weight"): generator.normal(0, 0.01, shape).astype(np.float32)
        for weight in table.distinct()
        for part in filter(AdapterRoom(slots=1).takes, weight.parts)
        for factor, shape in (("A", (RANK, part.shape[1])), ("B", (part.shape[0], RANK)))
    }
    folder.mkdir()
    save_file(tensors, folder / "adapter_model.safetensors")
    (folder / "adapter_config.json").write_text(json.dumps({"r": RANK}))
    return str(folder)


def adapters(args: argparse.Namespace) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        names = [save_adapter(Path(scratch, str(seed)), args.model, seed) for seed in range(ADAPTERS)]
        with headrace.Engine(args.model, lora_paths=names, **FLAGS) as engine:
            for work in ((1, 64, 64), (8, 64, 64), (32, 64, 64), (8, 256, 1)):
                mix = [names[index % ADAPTERS] for index in range(work[0])]
                pairs = [(rate(engine, *work), rate(engine, *work, lora_path=mix)) for _ in range(ROUNDS)]
                cost, base = 1 - statistics.median(b / a for a, b in pairs), statistics.median(a for a, _ in pairs)
                print(
                    "{} streams, {} in, {} out:".format(*work),
                    f"{base:.0f} tok/s; adapters cost {cost:.1%}",
                    flush=True,
                )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    commands = parser.add_subparsers(required=True)
    (command := commands.add_parser("quantised")).set_defaults(run=quantised)
    command.add_argument("text", type=Path)
    command.add_argument("models", nargs="+", help="@int8, @int4 or @fp8 quantises on load, and @kv takes 8-bit KV")
    command.add_argument("--llama-bench")
    (command := commands.add_parser("adapters")).set_defaults(run=adapters)
    command.add_argument("model")
    args = parser.parse_args()
    args.run(args)


if __name__ == "__main__":
    main()
