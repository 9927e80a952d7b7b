"""A load generator for any OpenAI-compatible server. Token counts are the server's own."""

import asyncio
import itertools
import json
import os
import random
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import aiohttp
import numpy as np
from rich.console import Console
from rich.table import Table

from headrace.errors import EngineError, InputError
from headrace.terminal import progress_bar
from headrace.workshop.options import Workload
from headrace.workshop.prompt_files import Messages, as_messages, read_prompts

Json = dict[str, Any]

_WORDS = (
    "time year people way day man thing woman life child world school state family student group country problem hand "
    "part place case week company system program question work number night point home water room mother area money "
    "story fact month book eye job word business side kind head house friend father power hour game line end city name"
)
_PERCENTILES = 50, 90, 99
_SILENCE_SECONDS = 600


@dataclass
class _Timing:
    sent: float
    arrivals: list[float] = field(default_factory=list)  # of the frames that carried output
    ended: float = 0.0
    usage: Json | None = None
    error: str | None = None


def run(workload: Workload) -> None:
    generator = random.Random(workload.seed)
    prompts = (
        _read_prompts(Path(workload.data), workload.route) if workload.data else _random_prompts(workload, generator)
    )
    timings = asyncio.run(
        _send_all(workload, list(itertools.islice(itertools.cycle(prompts), workload.requests)), generator)
    )
    failed = [timing for timing in timings if timing.error]
    if len(failed) < len(timings):
        figures = _summarise(timings)
        print(json.dumps(figures, indent=2)) if workload.json else _show(figures)
    if failed:
        raise EngineError(f"{len(failed)} of {len(timings)} requests failed, the first with: {failed[0].error}")


def _as_fields(prompt: str | Messages, route: str) -> Json:
    return {"messages": as_messages(prompt)} if route == "chat" else {"prompt": prompt}


def _random_prompts(workload: Workload, generator: random.Random) -> list[Json]:
    texts = (" ".join(generator.choices(_WORDS.split(), k=workload.input_len)) for _ in range(workload.requests))
    return [_as_fields(text, workload.route) for text in texts]


def _read_prompts(path: Path, route: str) -> list[Json]:
    prompts = read_prompts(path)
    if route != "chat" and (chats := [number for number, prompt in prompts.items() if not isinstance(prompt, str)]):
        raise InputError(f"Line {chats[0]} of {path} has messages, which need --route chat.")
    return [_as_fields(prompt, route) for prompt in prompts.values()]


async def _send_all(workload: Workload, prompts: list[Json], generator: random.Random) -> list[_Timing]:
    base = workload.url.rstrip("/").removesuffix("/v1") + "/v1"
    base = base if "://" in base else f"http://{base}"
    url = f"{base}/chat/completions" if workload.route == "chat" else f"{base}/completions"
    headers = {"Authorization": f"Bearer {key}"} if (key := os.environ.get("OPENAI_API_KEY")) else {}
    timeout = aiohttp.ClientTimeout(total=None, sock_connect=30, sock_read=_SILENCE_SECONDS)
    async with aiohttp.ClientSession(
        headers=headers, timeout=timeout, connector=aiohttp.TCPConnector(limit=0)
    ) as session:
        common = {
            "model": workload.model or await _first_model(session, base),
            "max_tokens": workload.output_len,
            "temperature": workload.temperature,
            "stream": True,
            "stream_options": {"include_usage": True},
        } | ({"ignore_eos": True} if workload.ignore_eos else {})
        warm_up = await _send(session, url, common | _as_fields("Hello", workload.route) | {"max_tokens": 2})
        if warm_up.error:
            raise InputError(f"{url} failed a first, short request: {warm_up.error}")
        room = asyncio.Semaphore(workload.concurrency)

        async def send_at(delay: float, prompt: Json) -> _Timing:
            await asyncio.sleep(delay)
            async with room:
                timing = await _send(session, url, common | prompt)
            advance(1)
            return timing

        gaps = (generator.expovariate(workload.request_rate) if workload.request_rate else 0.0 for _ in prompts)
        with progress_bar("Requests", len(prompts)) as advance:
            return await asyncio.gather(*map(send_at, itertools.accumulate(gaps), prompts))


async def _first_model(session: aiohttp.ClientSession, base: str) -> str:
    try:
        async with session.get(f"{base}/models", raise_for_status=True) as response:
            return str((await response.json(content_type=None))["data"][0]["id"])
    except (aiohttp.ClientError, TimeoutError, ValueError, LookupError, TypeError) as error:
        raise InputError(f"{base}/models lists no model ({error}). Start the server, or check the URL.") from None


async def _send(session: aiohttp.ClientSession, url: str, body: Json) -> _Timing:
    timing = _Timing(time.perf_counter())
    try:
        async with session.post(url, json=body) as response:
            if response.status != 200:
                raise ValueError(f"status {response.status}, {(await response.text())[:300]!r}")
            async for line in response.content:
                if line.startswith(b"data:") and (data := line[5:].strip()) != b"[DONE]":
                    _note(timing, json.loads(data))
        if not timing.usage:
            raise ValueError("the reply was not a stream that ends with token counts (stream_options.include_usage)")
    except (aiohttp.ClientError, TimeoutError, ValueError) as error:
        timing.error = str(error) or type(error).__name__
    timing.ended = time.perf_counter()
    return timing


def _note(timing: _Timing, frame: Json) -> None:
    if "error" in frame:
        raise ValueError(repr(frame["error"]))
    timing.usage = frame.get("usage") or timing.usage
    for choice in frame.get("choices") or []:
        delta = choice.get("delta") or {}
        if choice.get("text") or any(
            delta.get(key) for key in ("content", "reasoning_content", "reasoning", "tool_calls")
        ):
            timing.arrivals.append(time.perf_counter())


def _summarise(timings: list[_Timing]) -> Json:
    seconds = max(timing.ended for timing in timings) - min(timing.sent for timing in timings)
    good = [(timing, timing.usage) for timing in timings if timing.usage and not timing.error]
    read, written = (sum(usage[key] for _, usage in good) for key in ("prompt_tokens", "completion_tokens"))
    spoke = [(timing, usage["completion_tokens"]) for timing, usage in good if timing.arrivals]
    times = {
        "first_token_ms": [timing.arrivals[0] - timing.sent for timing, _ in spoke],
        "per_token_ms": [(timing.ended - timing.arrivals[0]) / (count - 1) for timing, count in spoke if count > 1],
        "between_frames_ms": [gap for timing, _ in spoke for gap in np.diff(timing.arrivals)],
        "whole_request_ms": [timing.ended - timing.sent for timing, _ in good],
    }
    return {
        "requests": len(good),
        "failed": len(timings) - len(good),
        "seconds": seconds,
        "input_tokens": read,
        "output_tokens": written,
        "requests_per_second": len(good) / seconds,
        "input_tokens_per_second": read / seconds,
        "output_tokens_per_second": written / seconds,
    } | {name: _spread(values) for name, values in times.items() if values}


def _spread(seconds: list[float]) -> Json:
    percentiles = {f"p{rank}": 1000 * float(np.percentile(seconds, rank)) for rank in _PERCENTILES}
    return {"mean": 1000 * float(np.mean(seconds))} | percentiles


def _show(figures: Json) -> None:
    console = Console(highlight=False)
    console.print(
        "{requests} requests in {seconds:.1f} s ({requests_per_second:.2f} a second), {failed} failed\n"
        "Throughput: {output_tokens_per_second:.1f} output tok/s, {input_tokens_per_second:.1f} input tok/s".format(
            **figures
        )
    )
    table = Table("ms", "mean", *(f"p{rank}" for rank in _PERCENTILES), box=None)
    for name, spread in figures.items():
        if isinstance(spread, dict):
            table.add_row(name.removesuffix("_ms").replace("_", " "), *(f"{value:.1f}" for value in spread.values()))
    console.print(table)
