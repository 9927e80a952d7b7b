#!/usr/bin/env python3
"""Decoding speed with the default drafters, over that with none, by concurrency, temperature and text.

The drafter is switched on and off every few steps of the same requests, since a machine drifts by more than is sought.
"""

import argparse
import itertools
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from headrace.backends.setup import Opened
from headrace.drafts.opening import open_drafter
from headrace.engine.core import Core
from headrace.engine.messages import Sampling, Submit
from headrace.frontend.sources import fetch_sources
from headrace.options import DEFAULT_MODEL, Options
from headrace.text.tokenizer import Tokenizer
from headrace.workshop.lockstep import leading
from headrace.workshop.prompt_files import as_messages, read_prompts

TEMPERATURES = {"greedy": 0.0, "sampled": 1.0, "random": 100.0}  # the last has random prompts too
STEPS_A_TURN, OUTPUT_TOKENS = 3, 96


class Switched:
    def __init__(self, drafter: Any) -> None:
        self.drafter, self.is_on, self.learn = drafter, True, drafter.learn

    @property
    def top_guesses(self) -> int:
        return self.drafter.top_guesses * self.is_on

    def guess(self, occasion: Any) -> Any:
        return self.drafter.guess(occasion) if self.is_on else None


def speed_up(opened: Opened, prompts: Iterator[list[int]], streams: int, temperature: float, seconds: float) -> float:
    """Over steps in which all the streams decode."""
    switched, totals, seeds = Switched(open_drafter(opened)), np.zeros((2, 2)), itertools.count()
    core = Core(opened.backend, opened.capacity, lambda outputs: None, switched)
    state = core.scheduler.state
    while totals[:, 1].sum() < seconds:
        for seed in itertools.islice(seeds, streams):
            core.submit(Submit(seed, next(prompts), OUTPUT_TOKENS, sampling=Sampling(seed, temperature)))
        for step in itertools.count():
            rows, switched.is_on = core.scheduler.running, bool(step // STEPS_A_TURN % 2)
            if len(rows) < streams and step:
                break
            known, is_decoding = state.known[rows].sum(), step and (state.known - state.computed)[rows].max() == 1
            began = time.perf_counter()
            core.turn()
            if is_decoding:
                totals[int(switched.is_on)] += state.known[rows].sum() - known, time.perf_counter() - began
        for earlier in range(seed + 1 - streams, seed + 1):
            core.abort(earlier)
    plain, guessing = totals[:, 0] / totals[:, 1]
    return guessing / plain


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path, help="prompts in JSON Lines")
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--streams", type=int, nargs="+", default=[1, 4, 16, 64])
    parser.add_argument("--seconds", type=float, default=10, help="of decoding, for each figure")
    args = parser.parse_args()
    sources, generator = fetch_sources(Options(args.model)), np.random.default_rng(0)
    tokenizer = Tokenizer(sources.tokenizer_folder)
    chats = itertools.cycle(
        tokenizer.encode(tokenizer.render_chat(as_messages(prompt), True, False, None, {}), add_special_tokens=False)
        for prompt in read_prompts(args.data).values()
    )
    noise = (generator.integers(sources.vocab_size, size=32).tolist() for _ in itertools.count())
    with leading(sources) as opened:
        for streams in args.streams:
            ratios = {
                name: speed_up(opened, noise if name == "random" else chats, streams, temperature, args.seconds)
                for name, temperature in TEMPERATURES.items()
            }
            print(
                f"{streams:3} streams:", ", ".join(f"{name} {ratio:.3f}" for name, ratio in ratios.items()), flush=True
            )


if __name__ == "__main__":
    main()
