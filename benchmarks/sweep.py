#!/usr/bin/env python3
"""Set the planner's choices beside other values of each setting, on three offline workloads, and plot the result.

TRACE is Azure's conversation trace, with the columns ContextTokens and GeneratedTokens. Plotting needs matplotlib.
"""

import argparse
import csv
import itertools
import random
import statistics
import time
from collections import defaultdict
from functools import partial
from pathlib import Path

import headrace

Lengths = list[tuple[int, int]]

SETTINGS = {
    "chunked_prefill_size": (48, 96, 192, 768, 1536),
    "max_running_requests": (8, 32, 128, 1024),
    "max_total_tokens": (8192,),
}


def workloads(trace: Path) -> dict[str, Lengths]:
    with trace.open(encoding="utf-8-sig") as file:
        rows, generator = list(itertools.islice(csv.DictReader(file), 40)), random.Random(0)
    return {
        "Azure trace, an eighth of the lengths": [
            (int(row["ContextTokens"]) // 8 + 1, int(row["GeneratedTokens"]) // 8 + 1) for row in rows
        ],
        "short chats": [(generator.randint(8, 32), generator.randint(8, 40)) for _ in range(160)],
        "long prompts": [(generator.randint(1500, 3000), 8) for _ in range(3)],
    }


def seconds(engine: headrace.Engine, lengths: Lengths) -> float:
    generator = random.Random(1)
    prompts = [generator.choices(range(1000), k=length) for length, _ in lengths]
    params = [{"temperature": 0, "max_new_tokens": count, "ignore_eos": True} for _, count in lengths]
    engine.flush_cache()
    began = time.perf_counter()
    engine.generate(input_ids=prompts, sampling_params=params)
    return time.perf_counter() - began


def plot(speeds: dict[tuple[str, int], dict[str, float]], defaults: dict[str, int], path: Path) -> None:
    from matplotlib import pyplot

    pyplot.rcParams["svg.fonttype"] = "none"
    figure, panels = pyplot.subplots(1, len(SETTINGS), figsize=(10, 3.2), sharey=True, layout="constrained")
    for panel, (setting, values) in zip(panels, SETTINGS.items(), strict=True):
        ticks = sorted({*values, defaults[setting]})
        for work in next(iter(speeds.values())):
            panel.plot(ticks, [speeds.get((setting, tick), {work: 1})[work] for tick in ticks], "o-", label=work)
        panel.axhline(1.05, color="grey", linestyle=":")
        panel.axvline(defaults[setting], color="black", linewidth=0.8)
        panel.set(xscale="log", xlabel=f"--{setting.replace('_', '-')}")
        panel.set_xticks(ticks, map(str, ticks))
        panel.minorticks_off()
    panels[0].set_ylabel("speed over the defaults'")
    panels[-1].legend(loc="lower right", fontsize="small")
    figure.savefig(path, metadata={"Date": None})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("trace", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--plot", type=Path)
    args = parser.parse_args()
    work, speeds = workloads(args.trace), {}
    start = partial(headrace.Engine, args.model, speculative_algorithm="NONE")
    for setting, value in ((setting, value) for setting, values in SETTINGS.items() for value in values):
        ratios = defaultdict(list)
        with start() as usual, start(**{setting: value}) as other:
            # In turns, and each first in turn, because a machine's speed drifts.
            for turn, (name, lengths) in itertools.product(range(args.rounds), work.items()):
                times = {engine: seconds(engine, lengths) for engine in (usual, other)[:: (-1) ** turn]}
                ratios[name].append(times[usual] / times[other])
            defaults = usual.get_server_info()["plan"]
        speeds[setting, value] = {name: statistics.median(values) for name, values in ratios.items()}
        print(f"{setting:21}{value:6}", *(f"{speed:.2f}" for speed in speeds[setting, value].values()), flush=True)
    if args.plot:
        plot(speeds, defaults, args.plot)


if __name__ == "__main__":
    main()
