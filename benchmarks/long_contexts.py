#!/usr/bin/env python3
"""Long contexts on dummy weights, at Llama-3.1-8B's shapes unless a model is named, with drafts off.

sparse: 12 streams of 32k tokens, with Double Sparsity and without. shared: 256 streams on one 4k prefix, which is read
once and then by each. growth: scoring a prompt and decoding after it, by its length.
"""

import argparse
import contextlib
import dataclasses
import json
import resource
import statistics
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
from gpu import LLAMA_8B

from headrace.backends.setup import Opened
from headrace.checkpoint.channels import channel_file
from headrace.engine.core import Core
from headrace.engine.messages import LogprobRequest, Submit
from headrace.engine.step import NO_RUNS
from headrace.frontend.sources import fetch_sources
from headrace.options import Options, checked
from headrace.workshop.lockstep import leading

STEPS = 24


def opening(flags: dict[str, Any]) -> contextlib.AbstractContextManager[Opened]:
    return leading(fetch_sources(checked(Options, flags)))


def prompt(length: int, seed: int) -> list[int]:
    return np.random.default_rng(seed).integers(1000, size=length).tolist()


def decoding(opened: Opened, prompts: list[list[int]], **fields: Any) -> Core:
    """An engine that has read them all."""
    core = Core(opened.backend, opened.capacity, lambda outputs: None)
    for id_, tokens in enumerate(prompts):
        core.submit(Submit(id_, tokens, opened.capacity.context_length - len(tokens), **fields))
    state = core.scheduler.state
    while core.scheduler.waiting or (state.computed < state.prompt_length)[core.scheduler.running].any():
        core.turn()
    return core


def step_seconds(core: Core) -> float:
    times = []
    for _ in range(STEPS):
        began = time.perf_counter()
        core.turn()
        times.append(time.perf_counter() - began)
    return statistics.median(times)


def sparse(flags: dict[str, Any], args: argparse.Namespace, folder: Path) -> None:
    config, streams, length = (
        fetch_sources(checked(Options, flags)).model.config,
        args.streams or 12,
        args.length or 32_768,
    )
    shape = config.num_hidden_layers, config.kv_heads, config.head_size
    (file := folder / "channels.json").write_bytes(channel_file({"qk": np.random.default_rng(0).random(shape)}))
    own, times = (
        {"enable_double_sparsity": True, "ds_channel_config_path": str(file), "ds_heavy_token_num": length // 16},
        [],
    )
    for more in ({}, own):
        with opening(flags | more | {"context_length": length + 512}) as opened:
            times.append(step_seconds(decoding(opened, [prompt(length, seed) for seed in range(streams)])))
    print(f"sparse: {times[0] * 1e3:.1f} ms to {times[1] * 1e3:.1f} ms a step, {times[0] / times[1]:.2f}x (target 2.2)")


def shared(flags: dict[str, Any], args: argparse.Namespace, folder: Path) -> None:
    streams, length = args.streams or 256, args.length or 4096
    with opening(flags | {"context_length": length + 512}) as opened:
        core = decoding(opened, [prompt(length, 0) + prompt(4, seed) for seed in range(streams)])
        once, forward = step_seconds(core), opened.backend.forward
        opened.backend.forward = lambda step: forward(dataclasses.replace(step, shared_runs=NO_RUNS))
        each = step_seconds(core)
    print(f"shared: {each * 1e3:.1f} ms to {once * 1e3:.1f} ms a step, {each / once:.2f}x (target 2.5)")


def growth(flags: dict[str, Any], args: argparse.Namespace, folder: Path) -> None:
    longest = args.length or 128_000
    with opening(flags | {"disable_radix_cache": True}) as opened:
        page_bytes = opened.facts["kv_cache_bytes"] / opened.capacity.pages / opened.capacity.page_size
        for length in (longest // 10, longest // 4, longest // 2, longest):
            began = time.perf_counter()
            core = decoding(opened, [prompt(length, 0)], logprobs=LogprobRequest(prompt_from=1))
            seconds, peak = time.perf_counter() - began, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
            print(
                f"growth: {length:6} tokens scored in {seconds:.2f} s, then {step_seconds(core) * 1e3:.1f} ms a step; "
                f"host peak {peak / 1e6:.0f} MB, KV {length * page_bytes / 1e6:.0f} MB",
                flush=True,
            )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("work", choices=["sparse", "shared", "growth"])
    parser.add_argument("--model")
    parser.add_argument("--streams", type=int)
    parser.add_argument("--length", type=int)
    parser.add_argument("--flags", type=json.loads, default={}, help="further options, as JSON")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(LLAMA_8B))
        flags = {"model_path": args.model or folder, "load_format": "dummy", "skip_tokenizer_init": True}
        flags |= {"speculative_algorithm": "NONE"} | args.flags
        {"sparse": sparse, "shared": shared, "growth": growth}[args.work](flags, args, Path(folder))


if __name__ == "__main__":
    main()
