"""Real servers on the XLA back end, on simulated devices and on loopback."""

import os
import subprocess
import sys

import pytest

from tests.support.checkpoints import SMOL
from tests.support.servers import engine_processes, free_port, second_node, serving

XLA = "--backend", "xla", "--device", "cpu", "--max-total-tokens", 1024
FEW_SIZES = "--chunked-prefill-size", 6, "--max-running-requests", 2


def two_nodes(devices=2):
    return *XLA, *FEW_SIZES, "--tp", devices, "--nnodes", 2, "--dist-init-addr", f"127.0.0.1:{free_port()}"


def assert_chats(server, devices):
    messages = [{"role": "user", "content": "What is the capital of France?"}]
    stream = server.openai.chat.completions.create(
        model="", messages=messages, temperature=0, stream=True, max_tokens=12
    )
    assert "Paris" in "".join(chunk.choices[0].delta.content or "" for chunk in stream)
    info = server.http.get("/server_info").json()
    assert info["weights_bytes_per_device"] == [pytest.approx(269e6 / devices, rel=0.15)] * devices
    assert "of KV cache and at most" in server.log


def test_a_real_model_chats_with_no_torch():
    with serving(SMOL, *XLA, *FEW_SIZES, "--tp", 3) as server:
        assert_chats(server, 3)
        assert not [mapped.path for mapped in server.engine_process.memory_maps() if "libtorch" in mapped.path]


def test_two_processes_chat_and_stop_together():
    flags = two_nodes()
    with second_node(SMOL, *flags) as other, serving(SMOL, *flags) as server:
        assert_chats(server, 2)
        connections = [c for node in (server.process, other) for c in engine_processes(node)[0].net_connections()]
        assert {c.laddr.ip for c in connections if c.status == "LISTEN"} <= {"127.0.0.1", "::ffff:127.0.0.1"}
        server.process.terminate()
        assert (server.process.wait(30), other.wait(30)) == (0, 0)


def test_a_node_notices_that_the_other_has_died(tiny):
    flags = two_nodes(devices=4)
    with second_node(tiny, *flags) as other, serving(tiny, *flags) as server:
        assert len(server.generate("one two three " * 9, params={"ignore_eos": True})["output_ids"]) == 8
        engine_processes(other)[0].kill()
        assert (server.process.wait(60), other.wait(30)) == (1, 1)


def test_programs_are_kept_on_disk_and_damaged_ones_are_made_again(tiny, tmp_path):
    def run():
        flags = *XLA, "--chunked-prefill-size", 1, "--dtype", "float32", "--load-format", "dummy", "--correct"
        command = [sys.executable, "-m", "headrace.bench_one_batch", "--model-path", tiny, *map(str, flags)]
        result = subprocess.run(command, env=os.environ | {"HEADRACE_CACHE": str(tmp_path)}, capture_output=True)
        assert b"agree with our own logits" in result.stdout, result.stderr
        return {file: file.stat().st_mtime_ns for file in tmp_path.glob("xla/*layers*")}

    first = run()
    assert first and run() == first
    os.truncate(damaged := min(first), 10)
    run()
    assert not damaged.exists() or damaged.stat().st_size > 10
