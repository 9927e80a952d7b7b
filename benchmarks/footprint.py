#!/usr/bin/env python3
"""Time `headrace serve` from launch to its first token, then report its memory and what it uses while idle.

Arguments go to `headrace serve`. The first start, which may download and compile, is not counted.
"""

import json
import socket
import subprocess
import sys
import time
import urllib.request
from typing import Any

import psutil

STARTS = 5
IDLE_SECONDS = 5


def call(port: int, route: str, body: dict[str, Any] | None = None) -> Any:
    request = urllib.request.Request(f"http://127.0.0.1:{port}{route}", (body and json.dumps(body).encode()) or None)
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as response:
        return json.load(response)


def chat(port: int, text: str, **fields: Any) -> None:
    call(port, "/v1/chat/completions", {"messages": [{"role": "user", "content": text}], **fields})


def first_token(server: subprocess.Popen[bytes], port: int) -> None:
    while server.poll() is None:
        try:
            return chat(port, "Hello", max_tokens=1)
        except OSError:
            time.sleep(0.02)
    sys.exit("The server did not start.")


def report_use(server: subprocess.Popen[bytes], port: int) -> None:
    processes = [front := psutil.Process(server.pid), *front.children()]
    chat(port, "Tell me about rivers. " * 400, n=32, max_tokens=64, ignore_eos=True)
    info = call(port, "/server_info")
    kv_share = info["internal_states"][0]["cached_pages"] * info["page_size"] / info["max_total_num_tokens"]
    weights, kv = sum(info["weights_bytes_per_device"]) / 1e6, kv_share * info["kv_cache_bytes"] / 1e6
    resident = sum(process.memory_info().rss for process in processes) / 1e6
    print(f"resident {resident:.0f} MB: weights {weights:.0f}, KV {kv:.0f}, the rest {resident - weights - kv:.0f}")

    def cpu_seconds() -> float:
        return sum(sum(process.cpu_times()[:2]) for process in processes)

    time.sleep(0.5)
    before = cpu_seconds()
    time.sleep(IDLE_SECONDS)
    print(f"CPU time in {IDLE_SECONDS} idle seconds: {cpu_seconds() - before:.2f} s")


def main() -> None:
    for start in range(STARTS + 1):
        with socket.create_server(("127.0.0.1", 0)) as unused:
            port = unused.getsockname()[1]
        began = time.perf_counter()
        flags = "--host", "127.0.0.1", "--port", str(port), "--log-level", "warning"
        with subprocess.Popen([sys.executable, "-m", "headrace", "serve", *sys.argv[1:], *flags]) as server:
            try:
                first_token(server, port)
                print(f"start {start}: first token after {time.perf_counter() - began:.2f} s", flush=True)
                if start == STARTS:
                    report_use(server, port)
            finally:
                server.terminate()


if __name__ == "__main__":
    main()
