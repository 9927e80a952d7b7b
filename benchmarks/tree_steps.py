#!/usr/bin/env python3
"""The time of one stream's whole step with full trees of guesses, over a plain one's, at Llama-3.1-8B's shapes.

The weights are dummy ones, so what is accepted means nothing. Only the times do.
"""

import argparse
import json
import tempfile
import time
from pathlib import Path
from typing import Any

from gpu import LLAMA_8B

from headrace.drafts.opening import open_drafter
from headrace.engine.core import Core
from headrace.engine.messages import Submit
from headrace.frontend.sources import fetch_sources
from headrace.options import Options, checked
from headrace.workshop.lockstep import leading

EAGLE = {"speculative_num_steps": 5, "speculative_eagle_topk": 8}
# Flags, and the target on an H100.
WORK: dict[str, tuple[dict[str, Any], float]] = {
    "plain": ({"speculative_algorithm": "NONE"}, 1.0),
    "16 nodes": ({"speculative_algorithm": "NGRAM", "speculative_num_draft_tokens": 16}, 1.15),
    "64 nodes": ({"speculative_algorithm": "NGRAM"}, 1.3),
    "EAGLE-3 at 5/8/64": (EAGLE, 1.6),
}
STEPS = 100


def step_seconds(flags: dict[str, Any]) -> tuple[float, float]:
    """And the mean size of a tree."""
    with leading(fetch_sources(checked(Options, flags))) as opened:
        core = Core(opened.backend, opened.capacity, lambda outputs: None, open_drafter(opened, is_free=True))
        core.submit(Submit(0, list(range(128)), 70 * STEPS))
        for _ in range(STEPS // 10):
            core.turn()
        before, began = core.state(), time.perf_counter()
        for _ in range(STEPS):
            core.turn()
        seconds, after = time.perf_counter() - began, core.state()
        steps = after.steps - before.steps
        return seconds / steps, (after.computed_tokens - before.computed_tokens) / steps


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--flags", type=json.loads, default={}, help="further options, as JSON")
    parser.add_argument("--config", type=json.loads, default={}, help="changes to the model's config, as JSON")
    args, times = parser.parse_args(), []
    with tempfile.TemporaryDirectory() as model, tempfile.TemporaryDirectory() as head:
        config = LLAMA_8B | args.config
        Path(model, "config.json").write_text(json.dumps(config))
        own = {"num_hidden_layers": 1, "draft_vocab_size": config["vocab_size"] // 4}
        Path(head, "config.json").write_text(json.dumps(config | own))
        common = {"model_path": model, "device": "cuda", "load_format": "dummy", "skip_tokenizer_init": True}
        for name, (flags, target) in WORK.items():
            draft = {"speculative_draft_model_path": head} if flags is EAGLE else {}
            seconds, nodes = step_seconds(common | {"max_total_tokens": 8192} | args.flags | flags | draft)
            times.append(seconds)
            print(f"{name:18} {nodes:4.1f} nodes {seconds * 1e3:7.2f} ms {seconds / times[0]:5.2f}x (target {target})")


if __name__ == "__main__":
    main()
