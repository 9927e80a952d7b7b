"""Settings follow from the model and the hardware, and explicit ones are obeyed or refused with one that works."""

import dataclasses
import json
import os
import re
import subprocess
import sys
import time

import pytest
from hypothesis import given
from hypothesis import strategies as st

import headrace
from headrace.backends.cpu.backend import CpuBackend
from headrace.backends.cpu.rig import CpuRig
from headrace.models import build_model
from headrace.options import Options
from headrace.plan import remembered, trials
from headrace.plan.hardware import SHEETS, idle_device
from headrace.plan.planner import Planner
from tests.support.checkpoints import SMOL
from tests.support.configs import GROK_2, LLAMA_8B, QWEN3_30B
from tests.support.cores import real_driver
from tests.support.servers import HEADRACE

GB = 10**9
MODELS = {"llama": build_model(LLAMA_8B), "qwen": build_model(QWEN3_30B), "grok": build_model(GROK_2)}


def plan(model="llama", device="h100", free_bytes=None, **flags):
    device = idle_device(device)
    device = device if free_bytes is None else dataclasses.replace(device, free_bytes=free_bytes)
    return Planner(MODELS[model], 2, device).plan(Options(**flags))[0]


def run_plan(config, folder, *flags):
    (folder / "config.json").write_text(json.dumps(config))
    return subprocess.run([*HEADRACE, "plan", folder, *map(str, flags)], capture_output=True, text=True)


def test_parameters_are_the_published_counts():
    assert [plan(name).parameters for name in MODELS] == [8_030_261_248, 30_532_122_624, 269_515_497_472]


def test_an_h100_gives_llama_8b_its_whole_context_and_480_000_tokens():
    planned = plan()
    assert (planned.context_length, planned.min_tp_size) == (131_072, 1)
    assert planned.max_total_tokens >= 480_000
    assert planned.per_device.kv_cache_bytes == planned.max_total_tokens * 128 * 1024


def test_a_modest_gpu_serves_the_longest_context_that_fits_and_says_so():
    planned = plan(device="l4")
    assert 30_000 < planned.context_length == planned.max_total_tokens < 50_000
    assert "longest that fits" in planned.reasons["context_length"]


def test_grok_2_fits_32_v6e_chips(tmp_path):
    result = run_plan(GROK_2, tmp_path, "--device", "tpu-v6e", "--tp-size", 32, "--json")
    planned = json.loads(result.stdout)
    assert (result.returncode, planned["fits"], planned["min_tp_size"]) == (0, True, 32)
    assert planned["per_device"]["weights_bytes"] == pytest.approx(17e9, rel=0.01)


@pytest.mark.parametrize(
    ("flags", "remedy"), [(("--tp", 4), "--tp-size 32"), (("--tp", 32, "--mem-fraction-static", 0.4), "Use 0.5")]
)
def test_where_it_does_not_the_remedy_is_named_and_the_json_is_whole(tmp_path, flags, remedy):
    result = run_plan(GROK_2, tmp_path, "--device", "tpu-v6e", *flags, "--json")
    planned = json.loads(result.stdout)
    assert (result.returncode, planned["fits"], planned["max_total_tokens"]) == (1, False, 0)
    assert {"parameters", "context_length", "max_running_requests", "chunked_prefill_size"} < planned.keys()
    assert {"memory_bytes", "weights_bytes", "kv_cache_bytes", "activations_bytes"} < planned["per_device"].keys()
    assert remedy in result.stderr


def test_the_text_has_a_bar_and_a_reason_for_each_setting(tmp_path):
    text = run_plan(QWEN3_30B, tmp_path, "--device", "H100", "--port", 9).stdout
    assert re.search(r"\[#{40,}=+\++x*\.*\] each device has 85", text)
    assert len(re.findall(r"--[a-z-]+ +[\d,]+  \w", text)) == 4
    assert "h100" in run_plan(QWEN3_30B, tmp_path, "--device", "h10").stderr


def test_a_server_follows_and_returns_the_plan_that_the_command_shows(tiny, tiny_server):
    shown = json.loads(subprocess.run([*HEADRACE, "plan", tiny, "--json"], capture_output=True, check=True).stdout)
    info = tiny_server.http.get("/server_info").json()
    for name in ("context_length", "max_running_requests", "chunked_prefill_size"):
        assert shown[name] == info["plan"][name] == info[name]
        assert f"--{name.replace('_', '-')}" in tiny_server.log
    assert [shown["per_device"]["weights_bytes"]] == info["weights_bytes_per_device"]
    assert info["step_costs"]["tokens"][:3] == [1, 2, 4]
    assert re.search(r"Start-up: planning .* weights .* warm-up", tiny_server.log)


@pytest.mark.parametrize("flags", [{}, {"backend": "torch"}, {"tp_size": 2}])
def test_planned_weights_are_the_measured_ones(flags):
    with headrace.Engine(SMOL, load_format="dummy", skip_tokenizer_init=True, **flags) as engine:
        info = engine.get_server_info()
    assert info["plan"]["per_device"]["weights_bytes"] == pytest.approx(info["weights_bytes_per_device"][0], rel=1e-3)


def test_experts_need_larger_steps_than_a_dense_model():
    assert plan("qwen", "h200").chunked_prefill_size > plan("llama", "h200").chunked_prefill_size


def test_the_usual_length_sets_how_many_requests_run():
    planned = plan(most_model_len=4000)
    assert planned.max_running_requests == pytest.approx(planned.max_total_tokens / 2000, abs=1)


def test_a_latency_target_bounds_the_step():
    planned = plan(token_latency_ms=20)
    seconds = planned.max_running_requests / planned.speeds.full_batch
    assert 0.01 < seconds < 0.02
    assert planned.chunked_prefill_size < 1024


@pytest.mark.parametrize(
    ("flags", "setting", "cost"),
    [
        ({"chunked_prefill_size": 128}, "chunked_prefill_size", "of the speed on prompts"),
        ({"chunked_prefill_size": 65_536}, "chunked_prefill_size", "of the KV cache and pauses"),
        ({"max_running_requests": 8}, "max_running_requests", "of the speed of a full batch"),
        ({"max_total_tokens": 4096}, "max_total_tokens", "of the speed of a full batch"),
    ],
)
def test_a_poor_value_is_obeyed_and_priced(flags, setting, cost):
    planned = plan(**flags)
    assert getattr(planned, setting) == flags[setting]
    assert cost in planned.reasons[setting]


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("context_length", 131_072),
        ("context_length", 10**6),
        ("max_total_tokens", 10**6),
        ("mem_fraction_static", 0.99),
        ("mem_fraction_static", 0.1),
        ("chunked_prefill_size", 10**6),
        ("max_running_requests", 10**6),
        ("token_latency_ms", 1.0),
    ],
)
def test_an_impossible_value_is_refused_with_one_that_works(name, value):
    problem = plan(device="l4", **{name: value}).problem
    assert f"--{name.replace('_', '-')}" in problem
    for suggested in filter(None, re.search(r"Use ([\d.]*\d)(?: to ([\d.]+\d))?", problem).groups()):
        assert plan(device="l4", **{name: type(value)(suggested)}).fits


def test_a_second_server_takes_what_the_first_left():
    first = plan(mem_fraction_static=0.4).per_device
    taken = first.weights_bytes + first.kv_cache_bytes + first.activations_bytes + 2 * first.others_bytes
    second = plan(free_bytes=first.memory_bytes - taken)
    assert 150_000 < second.max_total_tokens < 250_000
    assert plan(free_bytes=first.memory_bytes - taken, mem_fraction_static=0.4).fits


sizes = st.none() | st.integers(1, 10**5)


@given(st.sampled_from(list(SHEETS)), st.floats(0, 1), sizes, sizes, sizes, sizes)
def test_a_plan_never_exceeds_free_memory_and_obeys_what_is_given(device, free, context, chunk, running, pool):
    given = {"context_length": context, "chunked_prefill_size": chunk, "max_running_requests": running}
    planned = plan("llama", device, int(free * idle_device(device).free_bytes), **given, max_total_tokens=pool)
    assert planned.fits != bool(planned.problem)
    if planned.fits:
        memory = planned.per_device
        used = memory.weights_bytes + memory.kv_cache_bytes + memory.activations_bytes + memory.others_bytes
        assert used <= memory.memory_bytes
        assert all(getattr(planned, name) == value for name, value in given.items() if value)
        assert max(planned.context_length, pool or 0) <= planned.max_total_tokens


def test_an_impossible_value_is_refused_before_weights_are_read(tiny, monkeypatch):
    monkeypatch.setattr(CpuRig, "load", lambda rig: pytest.fail("weights were read"))
    with pytest.raises(headrace.InputError, match="--max-total-tokens"), real_driver(tiny, max_total_tokens=10**12):
        pass


def test_the_pool_shrinks_if_warm_up_finds_the_peak_higher(monkeypatch):
    pools, build, peak = [], CpuRig.build, CpuRig.peak_bytes
    monkeypatch.setattr(CpuRig, "memory", lambda rig: (2 * GB, 2 * GB))
    monkeypatch.setattr(CpuRig, "build", lambda rig, capacity: pools.append(capacity.pages) or build(rig, capacity))
    monkeypatch.setattr(CpuRig, "peak_bytes", lambda rig, backend: peak(rig, backend) + int(0.8 * GB))
    with real_driver(SMOL, load_format="dummy") as driver:
        assert pools[0] > pools[-1] == driver.capacity.pages


WORST_CASE = """
import sys
sys.modules["torch"] = None  # as in a server, or transformers would import it
import headrace
from headrace import host

def status(name):
    return 1024 * int(next(line for line in open("/proc/self/status") if line.startswith(name)).split()[1])

cap = int(sys.argv[2])
host.total_memory_bytes, host.available_memory_bytes = lambda: cap, lambda: cap - status("VmRSS")
with headrace.Engine(sys.argv[1], load_format="dummy", json_model_override_args='{"num_hidden_layers": 4}') as engine:
    info = engine.get_server_info()
    count, length = info["max_running_requests"], info["max_total_num_tokens"] // info["max_running_requests"]
    prompts = [[7] * (info["context_length"] - 1), *([token] * length for token in range(count))]
    scored = [True] + [False] * count
    engine.generate(input_ids=prompts, sampling_params={"max_new_tokens": 1}, return_logprob=scored,
                    logprob_start_len=0, top_logprobs_num=[5 * wanted for wanted in scored])
print(status("VmHWM"))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_the_worst_request_in_a_full_batch_stays_under_a_memory_cap():
    cap = 850 * 10**6
    result = subprocess.run([sys.executable, "-c", WORST_CASE, SMOL, str(cap)], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert cap / 2 < int(result.stdout) < cap


def test_tuning_keeps_the_fastest_step_and_later_starts_remember_it(tiny, tmp_path, monkeypatch):
    monkeypatch.setattr(remembered, "cache_folder", lambda: tmp_path)
    with real_driver(tiny) as driver:
        usual = driver.capacity.prefill_tokens
    tried, forward = set(), CpuBackend.forward

    def slow_but_for_half_steps(backend, step):
        tried.add(len(step.tokens))
        time.sleep(0.1 * (len(step.tokens) > usual // 2))
        forward(backend, step)

    monkeypatch.setattr(CpuBackend, "forward", slow_but_for_half_steps)
    monkeypatch.setattr(trials, "_TRY_SECONDS", 0.05)
    monkeypatch.setitem(os.environ, "TPU_WARM_UP_TUNING_TRIES", "3")
    with real_driver(tiny) as driver:
        assert (driver.capacity.prefill_tokens, len(tried)) == (usual // 2, 3)
    tried.clear()
    with real_driver(tiny, warm_up_tuning_tries=1) as driver:
        assert (driver.capacity.prefill_tokens, tried) == (usual // 2, set())

    for file in tmp_path.rglob("measurements/*"):
        file.write_text('{"damaged')
    monkeypatch.setattr(CpuBackend, "forward", forward)
    with real_driver(tiny, warm_up_tuning_tries=1):
        assert sum(b"damaged" not in file.read_bytes() for file in tmp_path.rglob("measurements/*")) == 2
