#!/usr/bin/env python3
"""Measure constrained output on a running server: validity over a file of schemas, speed, and a slow schema's effect.

SCHEMAS has one JSON object a line, with a `schema`. Needs httpx and jsonschema.
"""

import argparse
import json
import statistics
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import httpx
import jsonschema
from race import RECORD

ROUNDS = 5
TOPICS = [f"{count} {thing}" for count in range(2, 10) for thing in ("apples", "trains", "hours", "coins")]
CONSTRAINTS = {
    "a record": ("Describe a word problem about {} as JSON.", {"json_schema": RECORD}),
    "a long string": ("Tell a long story about {}.", {"json_schema": {"type": "string"}}),
    "a short string": ("Tell a long story about {}.", {"json_schema": {"type": "string", "maxLength": 250}}),
    "any JSON": ("Describe a shop with {} in JSON.", {"response_format": {"type": "json_object"}}),
    "a regex": ("Tell a long story about {}.", {"regex": r"([A-Za-z]+[,.]? ){200}"}),
}
EXPLODING = {"allOf": [{"anyOf": [{"properties": {f"{k}{i}": {"const": i}}} for k in "abcd"]} for i in range(40)]}


def chat(http: httpx.Client, text: str, **fields: Any) -> httpx.Response:
    return http.post("/v1/chat/completions", json={"messages": [{"role": "user", "content": text}]} | fields)


def outcome(http: httpx.Client, schema: Any) -> str:
    response = chat(http, "Give an example as JSON.", json_schema=schema, max_tokens=512, seed=0, temperature=0.7)
    if response.status_code != 200:
        return f"refused: {response.json()['message']}"
    (choice,) = response.json()["choices"]
    if choice["finish_reason"] != "stop":
        return "unfinished"
    validator = jsonschema.validators.validator_for(schema)(schema)
    return "valid" if validator.is_valid(json.loads(choice["message"]["content"])) else "INVALID"


def rate(http: httpx.Client, question: str, lengths: list[int], **fields: Any) -> tuple[float, list[int]]:
    """Output tokens a second over one stream for each length, and how many each wrote."""

    def written(topic: str, length: int) -> int:
        response = chat(http, question.format(topic), max_tokens=length, temperature=0, **fields)
        return response.raise_for_status().json()["usage"]["completion_tokens"]

    began = time.perf_counter()
    with ThreadPoolExecutor(len(lengths)) as pool:
        counts = list(pool.map(written, TOPICS, lengths))
    return sum(counts) / (time.perf_counter() - began), counts


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("url")
    parser.add_argument("--schemas", type=Path)
    args = parser.parse_args()
    http = httpx.Client(base_url=args.url, timeout=600, trust_env=False)
    if args.schemas:
        schemas = [json.loads(line)["schema"] for line in args.schemas.read_text("utf-8").splitlines()]
        with ThreadPoolExecutor(50) as pool:
            print(dict(Counter(pool.map(lambda schema: outcome(http, schema), schemas))), flush=True)

    for name, (question, fields) in CONSTRAINTS.items():
        for streams in (1, 32):
            # Free text runs to the same lengths, from the same cached prompts, and the two take turns.
            _, lengths = rate(http, question, [64] * streams, **fields)
            pairs = [
                [rate(http, question, lengths, **own)[0] for own in (fields, {"ignore_eos": True})]
                for _ in range(ROUNDS)
            ]
            print(
                f"{name:14} {streams:2} streams: {statistics.median(a / b for a, b in pairs):.2f}x free text",
                flush=True,
            )

    ratios = []
    for attempt in range(ROUNDS):
        alone, _ = rate(http, "Tell a story about {}.", [64], ignore_eos=True)
        with ThreadPoolExecutor() as pool:
            pool.submit(chat, http, "Hi", json_schema=EXPLODING | {"title": f"{time.time()} {attempt}"})
            ratios.append(rate(http, "Tell a story about {}.", [64], ignore_eos=True)[0] / alone)
    print(f"one stream beside a schema that explodes: {statistics.median(ratios):.2f}x its speed alone")


if __name__ == "__main__":
    main()
