"""Clients that leave, pools that fill, and processes that end."""

import json
import random
import signal
import socket
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from tests.support.checkpoints import VOCAB
from tests.support.servers import HEADRACE, serving, wait_until

ENDLESS = {"text": "Count:", "sampling_params": {"max_new_tokens": 8000, "ignore_eos": True}}


def open_request(server, body):
    connection = socket.create_connection(("127.0.0.1", server.http.base_url.port))
    payload = json.dumps(body).encode()
    connection.sendall(
        b"POST /generate HTTP/1.1\r\nHost: 127.0.0.1\r\nContent-Length: %d\r\n\r\n" % len(payload) + payload
    )
    return connection


def is_idle(server):
    state = server.state()
    return not (state["running_requests"] or state["waiting_requests"] or state["used_pages"])


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("stage", ["waiting", "prefilling", "decoding"])
def test_a_client_that_leaves_takes_its_request_along(smol_server, stage, stream):
    long_prompt = {"input_ids": random.Random(f"{stage}{stream}").choices(range(40_000), k=8000)}
    # The second of two samples waits for the first to compute their prompt.
    body = {"decoding": ENDLESS, "prefilling": long_prompt, "waiting": long_prompt | {"sampling_params": {"n": 2}}}[
        stage
    ]
    before = smol_server.state()["computed_tokens"]
    with open_request(smol_server, body | {"stream": stream}):
        wait_until(lambda: smol_server.state()["waiting_requests" if stage == "waiting" else "running_requests"])
    wait_until(lambda: is_idle(smol_server))
    assert smol_server.state()["computed_tokens"] - before < 4000


def test_abort_by_name_returns_what_there_is(smol_server):
    with ThreadPoolExecutor() as pool:
        reply = pool.submit(smol_server.http.post, "/generate", json=ENDLESS | {"rid": "doomed"})
        wait_until(lambda: smol_server.state()["running_requests"])
        assert len(smol_server.generate("Another")["output_ids"]) == 8
        assert smol_server.http.post("/abort_request", json={"rid": "doomed"}).status_code == 200
    assert reply.result().json()["meta_info"]["finish_reason"]["type"] == "abort"
    assert len(reply.result().json()["output_ids"]) >= 8


def test_a_short_request_is_answered_while_a_long_prompt_is_read(smol_server):
    before = smol_server.state()["computed_tokens"]
    with open_request(smol_server, {"input_ids": random.Random(0).choices(range(40_000), k=8000)}):
        wait_until(lambda: smol_server.state()["running_requests"])
        smol_server.generate("Quick:")
        assert smol_server.state()["computed_tokens"] - before < 4000
    wait_until(lambda: is_idle(smol_server))


def test_a_small_pool_under_load_gives_the_same_answers_and_loses_no_page(tiny, tiny_server):
    generator = random.Random(0)
    prompts = [generator.choices(range(VOCAB), k=generator.randrange(1, 90)) for _ in range(40)]
    params = {"max_new_tokens": 150, "temperature": 1, "sampling_seed": 4}
    with serving(tiny, "--max-total-tokens", 512, "--chunked-prefill-size", 7) as server:
        assert "context of 512 tokens, the longest that fits" in server.log
        for _ in range(5):
            open_request(server, {"input_ids": prompts, "sampling_params": params, "stream": True}).close()
        replies = server.generate(input_ids=prompts, params=params)
        wait_until(lambda: is_idle(server))
        assert server.state()["free_pages"] + server.state()["cached_pages"] == 512 // 32
    assert sum(reply["meta_info"]["num_retractions"] for reply in replies) > 0
    assert [r["output_ids"] for r in replies] == [
        r["output_ids"] for r in tiny_server.generate(input_ids=prompts, params=params)
    ]


def test_an_idle_server_never_wakes(smol_server):
    smol_server.generate("Hello")
    processes = psutil.Process(smol_server.process.pid), smol_server.engine_process

    def sleeps_for_a_second():
        before = [(p.cpu_times(), p.num_ctx_switches()) for p in processes]
        time.sleep(1)
        return before == [(p.cpu_times(), p.num_ctx_switches()) for p in processes]

    assert wait_until(sleeps_for_a_second, seconds=10)


def test_resident_memory_is_weights_and_kv_and_little_else(smol_server):
    smol_server.generate(["Tell me a story."] * 64, return_logprob=True, logprob_start_len=0)
    info = smol_server.http.get("/server_info").json()
    page_bytes = info["kv_cache_bytes"] * info["page_size"] / info["max_total_num_tokens"]
    touched = (smol_server.state()["cached_pages"] + 64) * page_bytes
    resident = sum(p.memory_info().rss for p in (psutil.Process(smol_server.process.pid), smol_server.engine_process))
    assert resident < sum(info["weights_bytes_per_device"]) + touched + 600e6


def test_a_dead_engine_fails_open_requests_and_the_server(tiny):
    body = {"input_ids": [5], "sampling_params": {"max_new_tokens": 1000, "ignore_eos": True, "n": 128}}
    with serving(tiny, "--max-running-requests", 1) as server, ThreadPoolExecutor() as pool:
        whole, streamed = (pool.submit(server.http.post, "/generate", json=body | {"stream": s}) for s in (False, True))
        wait_until(lambda: server.state()["waiting_requests"] > 128)
        server.engine_process.kill()
        assert whole.result().status_code == 500
        assert 'data: {"error":' in streamed.result().text
        assert server.process.wait(30) == 1


def test_a_killed_server_leaves_no_engine(tiny):
    with serving(tiny) as server:
        engine = server.engine_process
    wait_until(lambda: not engine.is_running() or engine.status() == psutil.STATUS_ZOMBIE)
    assert server.process.returncode == -signal.SIGKILL


@pytest.mark.parametrize("stop", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_lets_open_requests_finish(tiny, stop):
    params = {"max_new_tokens": 1000, "ignore_eos": True, "n": 4}
    with serving(tiny, "--max-running-requests", 1) as server, ThreadPoolExecutor() as pool:
        replies = pool.submit(server.generate, input_ids=[5], params=params)
        wait_until(lambda: server.state()["running_requests"])
        server.process.send_signal(stop)
        assert [len(reply["output_ids"]) for reply in replies.result()] == [1000] * 4
        assert server.process.wait(30) == 0
        assert "Traceback" not in server.log


def test_a_busy_port_is_refused_in_one_line(tiny, tiny_server):
    command = [*HEADRACE, "serve", tiny, "--host", "127.0.0.1", "--port", str(tiny_server.http.base_url.port)]
    run = subprocess.run(command, capture_output=True, text=True)
    assert (run.returncode, run.stderr.count("\n")) == (2, 1)
    assert "--port" in run.stderr
