"""`python -m headrace.bench_one_batch`: timing a back end on fixed batches."""

import asyncio
import dataclasses
import itertools
import json
import statistics
import time
from pathlib import Path
from typing import Any

import numpy as np

from headrace.backends.setup import Opened
from headrace.engine.messages import Submit
from headrace.errors import InputError
from headrace.frontend.engines import Engines
from headrace.frontend.sources import fetch_sources
from headrace.options import Options
from headrace.placement import leads
from headrace.workshop.lockstep import Lockstep, leading, pages_each
from headrace.workshop.logit_check import PROMPTS, check_logits
from headrace.workshop.options import OneBatch


def run(options: Options, plan: OneBatch) -> None:
    if options.dp_size > 1:
        raise InputError("One batch runs on one replica. Leave out --dp-size.")
    rows = options.max_running_requests or max(*plan.batch_size, len(PROMPTS))
    algorithm = (
        "NONE"
        if options.speculative_algorithm == "AUTO" and not options.speculative_draft_model_path
        else options.speculative_algorithm
    )
    sources = fetch_sources(dataclasses.replace(options, max_running_requests=rows, speculative_algorithm=algorithm))
    if not leads(options):
        asyncio.run(Engines(sources).follow())
    elif plan.correct:
        check_logits(sources, plan)
    else:
        with leading(sources) as opened:
            _time_all(opened, sources.vocab_size, plan)


def _time_all(opened: Opened, vocab_size: int, plan: OneBatch) -> None:
    shapes = list(itertools.product(plan.batch_size, plan.input_len, plan.output_len))
    size, input_len, output_len = max(plan.batch_size), max(plan.input_len), max(plan.output_len)
    pages_each(opened.capacity, size, input_len + output_len)  # refuses now, not after the smaller runs
    _time(opened, vocab_size, shapes[0][0], min(shapes[0][1], 64), min(shapes[0][2], 4))  # a warm-up
    for size, input_len, output_len in shapes:
        prefill, *decodes = _time(opened, vocab_size, size, input_len, output_len)
        print(f"Batch size {size}, {input_len} tokens in, {output_len} out")
        row = {"run_name": plan.run_name, "batch_size": size, "input_len": input_len, "output_len": output_len}
        row |= _report("Prefill.", "prefill_latency", "prefill_throughput", prefill, size * input_len)
        if decodes:
            median = statistics.median(decodes)
            row |= _report("Decode.  median", "median_decode_latency", "median_decode_throughput", median, size)
        total, tokens = prefill + sum(decodes), size * (input_len + output_len)
        row |= _report("Total.", "total_latency", "overall_throughput", total, tokens)
        row["weights_bytes_per_device"] = opened.facts["weights_bytes_per_device"]
        if plan.result_filename:
            _append(Path(plan.result_filename), row)


def _report(title: str, latency_key: str, throughput_key: str, seconds: float, tokens: int) -> dict[str, float]:
    print(f"{title} latency: {seconds:.5f} s, throughput: {tokens / seconds:9.2f} token/s", flush=True)
    return {latency_key: seconds, throughput_key: tokens / seconds}


def _time(opened: Opened, vocab_size: int, size: int, input_len: int, output_len: int) -> list[float]:
    """The seconds to each token."""
    prompts = np.random.default_rng(0).integers(vocab_size, size=(size, input_len)).tolist()
    batch, seconds = Lockstep(opened, [Submit(0, prompt, output_len) for prompt in prompts]), []
    for _ in range(output_len):
        began = time.perf_counter()
        batch.advance()
        seconds.append(time.perf_counter() - began)
    return seconds


def _append(path: Path, row: dict[str, Any]) -> None:
    try:
        with path.open("a") as file:
            print(json.dumps(row), file=file)
    except OSError as error:
        raise InputError(f"Cannot write to {path} ({error.strerror}). Choose another --result-filename.") from None
