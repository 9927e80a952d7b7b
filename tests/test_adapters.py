"""LoRA adapters: against peft, in the cache, and through the routes."""

import json
import re
import subprocess
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import openai
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace
from safetensors.torch import load_file, save_file

import headrace
from headrace.engine.messages import Submit
from headrace.models.adapters import Adapter
from tests.support.adapters import SETTINGS, assert_any_mix_matches_peft, give_to, save_adapter, with_adapter
from tests.support.checkpoints import VOCAB, edit_json, reference_logprobs, save_model
from tests.support.cores import fake_driver, knowing_drafter, real_driver
from tests.support.families import CASES, PROMPT
from tests.support.quantised import save_quantised
from tests.support.servers import HEADRACE, serving, wait_until
from tests.support.workloads import requests

GREEDY = {"temperature": 0, "max_new_tokens": 12, "ignore_eos": True}


@pytest.mark.parametrize("case", ["llama-tied-biased", "llama-odd-sizes", "gemma3"])
def test_any_mix_matches_peft(case, tmp_path):
    family, config = CASES[case]
    base = save_model(tmp_path / "base", family, **config)
    assert_any_mix_matches_peft(tmp_path, base, base)


def test_on_a_quantised_base(tmp_path):
    assert_any_mix_matches_peft(tmp_path, *save_quantised(tmp_path, "gptq-act-order"))


@pytest.fixture(scope="module")
def adapters(tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("adapters")
    return {name: save_adapter(folder / name, tiny, **own) for name, own in SETTINGS.items()}


def test_every_feature_at_once_gives_the_bits_of_a_lone_run(tiny, adapters):
    flags = {"max_lora_rank": 20, "quantization": "int8", "kv_cache_dtype": "fp8"}

    def with_adapters(driver):
        keys = [None, *give_to(driver, tiny, adapters.values(), "bfloat16")]
        return [replace(spec, adapter=keys[spec.id % 4]) for spec in requests()]

    with real_driver(tiny, threads=1, disable_radix_cache=True, chunked_prefill_size=-1, **flags) as driver:
        specs = with_adapters(driver)
        wanted = [driver.run(spec)[0] for spec in specs]
    drafter = knowing_drafter([spec.prompt + own.tokens for spec, own in zip(specs, wanted, strict=True)], VOCAB)
    with real_driver(tiny, drafter, threads=3, chunked_prefill_size=50, max_loras_per_batch=2, **flags) as driver:
        for _ in ("cold", "warm"):
            results = driver.run(*with_adapters(driver), preempt_every=9)
            assert [(r.tokens, r.scores) for r in results] == [(r.tokens, r.scores) for r in wanted]


@settings(max_examples=60)
@given(
    st.lists(st.tuples(st.integers(0, 6), st.integers(1, 30), st.integers(1, 9)), min_size=1, max_size=25),
    st.integers(1, 3),
)
def test_each_request_gets_its_own_adapter_and_no_others_cache(wishes, slots):
    def run(*specs):
        driver = fake_driver(adapter_slots=slots, pages=64)
        driver.core.scheduler.adapters.library |= {str(key): Adapter(str(key), {}, key == 1) for key in range(7)}
        return [result.tokens for result in driver.run(*specs, preempt_every=5)]

    specs = [Submit(i, [1] * size, new, adapter=str(key) if key else None) for i, (key, size, new) in enumerate(wishes)]
    assert run(*specs) == [run(spec)[0] for spec in specs]


def test_an_adapter_that_waits_for_a_slot_is_not_starved_and_holds_up_nobody_at_first():
    driver = fake_driver(adapter_slots=1)
    driver.core.scheduler.adapters.library |= {key: Adapter(key, {}) for key in ("busy", "rare")}
    driver.core.submit(Submit(0, [1], 8, adapter="busy"))
    driver.core.submit(Submit(1, [1], 1, adapter="rare"))
    for id_ in range(2, 100):
        driver.core.submit(Submit(id_, [1], 8, adapter="busy"))
        driver.turn()
    assert 10 < driver.finished.index(1) < 50


def test_the_cache_follows_an_adapters_content_and_not_its_name(tiny, adapters):
    def ask(name):
        reply = engine.generate(input_ids=PROMPT[:100], sampling_params=GREEDY, lora_path=name)
        return reply["output_ids"], reply["meta_info"]["cached_tokens"]

    with headrace.Engine(tiny, enable_lora=True) as engine:
        engine.load_lora_adapter("mine", adapters["everywhere"])
        (base, _), (first, cached) = ask(None), ask("mine")
        assert (first != base, cached) == (True, 0)
        engine.unload_lora_adapter("mine")
        engine.load_lora_adapter("mine", adapters["q-and-v"])
        second, cached = ask("mine")
        assert (second != first, cached) == (True, 0)
        engine.load_lora_adapter("renamed", adapters["everywhere"])
        assert ask("renamed") == (first, 99)


def test_hundreds_of_adapters_in_one_batch(tiny, adapters, tmp_path):
    tensors, folders = load_file(adapters["q-and-v"] / "adapter_model.safetensors"), []
    for index in range(200):
        (folder := tmp_path / str(index)).mkdir()
        (folder / "adapter_config.json").write_bytes((adapters["q-and-v"] / "adapter_config.json").read_bytes())
        save_file(
            {name: value * (1 + index / 200) for name, value in tensors.items()}, folder / "adapter_model.safetensors"
        )
        folders.append(str(folder))
    asked = {"sampling_params": {"max_new_tokens": 0}, "return_logprob": True, "logprob_start_len": 0}
    with headrace.Engine(tiny, lora_paths=folders, dtype="float32") as engine:
        replies = engine.generate(input_ids=[PROMPT[:9]] * 200, lora_path=folders, **asked)
    ours = [[entry[0] for entry in reply["meta_info"]["input_token_logprobs"][1:]] for reply in replies]
    assert len(set(map(tuple, ours))) == 200
    for index in (0, 123, 199):
        wanted = reference_logprobs(with_adapter(tiny, folders[index]), PROMPT[:9])[np.arange(8), PROMPT[1:9]]
        np.testing.assert_allclose(ours[index], wanted, atol=1e-3)


@pytest.fixture(scope="module")
def server(tiny, adapters):
    listed = json.dumps({"lora_name": "pinned", "lora_path": str(adapters["q-and-v"]), "pinned": True})
    with serving(
        tiny, "--served-model-name", "base", "--dp", 2, "--lora-paths", f"wide={adapters['everywhere']}", listed
    ) as server:
        yield server
        assert "Traceback" not in server.log


def complete(server, model, **fields):
    return server.openai.completions.create(model=model, prompt="The name", temperature=0, extra_body=fields)


def test_every_way_to_name_one(server):
    wanted = server.generate("The name", params={"max_new_tokens": 16}, lora_path="wide")["text"]
    replies = [
        complete(server, "wide"),
        complete(server, "base:wide", lora_path="pinned"),
        complete(server, "x", lora_path="wide"),
    ]
    assert {(reply.model, reply.choices[0].text) for reply in replies} == {("wide", wanted)}
    assert complete(server, "base").choices[0].text == complete(server, "anything").choices[0].text != wanted
    chat = {"messages": [{"role": "user", "content": "Hi"}], "temperature": 0, "max_tokens": 9}
    assert (
        len(
            {
                server.openai.chat.completions.create(model=m, **chat).choices[0].message.content
                for m in ("wide", "base")
            }
        )
        == 2
    )
    assert {(card.id, card.parent) for card in server.openai.models.list()} == {
        ("base", None),
        ("wide", "base"),
        ("pinned", "base"),
    }
    for name in ("base:other", "pined"):
        with pytest.raises(openai.BadRequestError, match="These are: wide, pinned"):
            complete(server, name)


def test_unloading_lets_open_requests_finish_and_refuses_later_ones(server, tiny, tmp_path):
    body = {"lora_name": "late", "lora_path": str(save_adapter(tmp_path, tiny, 5, r=2, target_modules=["o_proj"]))}
    assert server.http.post("/load_lora_adapter", json=body).json()["loaded_adapters"]["late"] == body["lora_path"]
    assert "loaded already" in server.http.post("/v1/load_lora_adapter", json=body).json()["error_message"]
    long = {"text": ["Once"] * 300, "params": GREEDY | {"max_new_tokens": 200}, "lora_path": "late"}
    wanted = server.generate(**long | {"text": "Once"})["output_ids"]
    with ThreadPoolExecutor() as pool:
        answer = pool.submit(server.generate, **long)
        wait_until(lambda: server.state()["running_requests"] or answer.done())
        assert server.http.post("/unload_lora_adapter", json={"lora_name": "late"}).json()["success"]
        assert all(reply["output_ids"] == wanted for reply in answer.result())
    with pytest.raises(openai.BadRequestError, match="No adapter named 'late'"):
        complete(server, "late")
    refused = server.http.post("/unload_lora_adapter", json={"lora_name": "late"})
    assert (refused.status_code, refused.json()["success"]) == (400, False)
    assert server.http.post("/load_lora_adapter", json=body, headers={"origin": "http://page.test"}).status_code == 403


def test_the_terminal_answers_with_the_adapter(server, tiny, adapters):
    flags = ["--model", tiny, "--temperature", "0", "--max-tokens", "9", "--lora-paths", adapters["everywhere"]]
    run = subprocess.run([*HEADRACE, "generate", "Hi", *flags], capture_output=True, text=True)
    chat = {"messages": [{"role": "user", "content": "Hi"}], "temperature": 0, "max_tokens": 9}
    assert run.stdout == server.openai.chat.completions.create(model="wide", **chat).choices[0].message.content + "\n"


@pytest.fixture(scope="module")
def engine(tiny):
    with headrace.Engine(tiny, max_lora_rank=8, lora_target_modules=["q_proj", "v_proj", "up_proj"]) as engine:
        yield engine


def refusal(engine, folder):
    with pytest.raises(headrace.InputError) as caught:
        engine.load_lora_adapter("bad", folder)
    assert "\n" not in str(caught.value)
    assert not engine.get_server_info()["loaded_adapters"]
    return str(caught.value)


@pytest.mark.parametrize(
    ("own", "named"),
    [
        ({"use_dora": True}, "use_dora"),
        ({"bias": "all"}, "bias"),
        ({"lora_bias": True}, "lora_bias"),
        ({"modules_to_save": ["lm_head"]}, "modules_to_save"),
        ({"init_lora_weights": "pissa"}, "init_lora_weights"),
        ({"trainable_token_indices": [0]}, "trainable_token_indices"),
        ({"layer_replication": [(0, 2), (0, 1)]}, "layer_replication"),
        ({"target_modules": ["embed_tokens"]}, r"embed_tokens\S+ in \S+adapter_model.safetensors"),
        ({"target_modules": ["lm_head"]}, r"lm_head\S+ in \S+adapter_model.safetensors"),
        ({"target_modules": ["k_proj"]}, "k_proj.*--lora-target-modules"),
        ({"r": 9}, "--max-lora-rank 9"),
    ],
)
@pytest.mark.filterwarnings("ignore")
def test_what_would_change_the_arithmetic_is_refused_by_name(engine, tiny, own, named, tmp_path):
    assert re.search(named, refusal(engine, save_adapter(tmp_path, tiny, **{"target_modules": ["q_proj"]} | own)))


def test_damaged_and_mismatched_files(engine, tiny, tmp_path):
    other = save_adapter(
        tmp_path / "other", save_model(tmp_path / "base", intermediate_size=64), target_modules=["up_proj"]
    )
    assert re.search(r"up_proj.lora_B.weight in \S+ is \[64, 8\].*\[160, 8\]", refusal(engine, other))
    folder = save_adapter(tmp_path / "own", tiny, target_modules=["q_proj"])
    tensors = load_file(file := folder / "adapter_model.safetensors")
    save_file({name: value * torch.inf for name, value in tensors.items()}, file)
    assert "not numbers" in refusal(engine, folder)
    save_file(dict(list(tensors.items())[1:]), file)
    assert "lacks its other factor" in refusal(engine, folder)
    file.write_bytes(file.read_bytes()[:-9])
    assert "cut short in base_model" in refusal(engine, folder)
    edit_json(folder / "adapter_config.json", a_setting_of_next_year=1)
    assert "a_setting_of_next_year" in refusal(engine, folder)
    assert "no folder" in refusal(engine, tmp_path / "absent")


def test_without_room_the_flag_is_named(tiny_server, adapters):
    body = {"lora_name": "a", "lora_path": str(adapters["q-and-v"])}
    assert "--enable-lora" in tiny_server.http.post("/load_lora_adapter", json=body).json()["error_message"]
