"""Guessing changes no output, pays for itself, and keeps what it learns apart."""

import dataclasses
import json
import math
import re
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import headrace
from headrace import worker
from headrace.drafts import table
from headrace.drafts.budget import Budget
from headrace.drafts.curve import Curve
from headrace.drafts.opening import open_drafter
from headrace.engine.messages import Sampling, Submit
from headrace.plan import planner
from headrace.plan.trials import StepCosts, Trials
from tests.support.adapters import SETTINGS, save_adapter
from tests.support.checkpoints import VOCAB, load_reference, reference_logprobs, save_model, save_tokenizer
from tests.support.cores import Driver, real_driver
from tests.support.eagle import FEW_TOKENS, assert_drafts_plainly, save_eagle, save_target
from tests.support.families import CASES, PROMPT

GREEDY = {"temperature": 0, "max_new_tokens": 40, "ignore_eos": True}
SEEDED = {"temperature": 0.7, "sampling_seed": 5, "max_new_tokens": 40}
WISHES = [
    GREEDY,
    GREEDY | {"repetition_penalty": 1.2, "frequency_penalty": 0.05, "logit_bias": FEW_TOKENS},
    SEEDED | {"top_k": 2},
    SEEDED | {"top_p": 0.5, "logit_bias": FEW_TOKENS, "stop_token_ids": [13], "min_new_tokens": 25},
    SEEDED | {"regex": "(the (object|type) is ){6}[a-c]{9}"},
    SEEDED | {"json_schema": json.dumps({"type": "array", "items": {"enum": ["name", "value"]}, "minItems": 9})},
]


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("drafts")
    target = save_tokenizer(save_target(folder / "target", torch.bfloat16))
    return {
        "target": target,
        "adapter": save_adapter(folder / "adapter", target, **SETTINGS["q-and-v"]),
        "EAGLE": save_eagle(folder / "first", 1, pickled=True),
        "EAGLE3": save_eagle(folder / "third", 3),
        "STANDALONE": save_model(folder / "small", "qwen3", vocab_size=VOCAB - 4, hidden_size=32),
    }


@pytest.fixture(scope="module")
def always_guessing():
    """Tiny models are so fast that no guess would pay."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(worker, "open_drafter", partial(open_drafter, is_free=True))
        patch.setattr(planner, "_MOST_COPY_COST", math.inf)
        yield


def answers(engine):
    prompts = [PROMPT[: 30 * (i % 4)] + [11, 12, 13, 11] * 3 + [20 + i] for i in range(2 * len(WISHES))]
    adapters = [None] * len(WISHES) + ["mine"] * len(WISHES)
    replies = engine.generate(None, WISHES * 2, prompts, lora_path=adapters, return_logprob=True, top_logprobs_num=2)
    fields = "finish_reason", "completion_tokens", "output_token_logprobs", "output_top_logprobs"
    accepted = sum(reply["meta_info"].get("spec_accept_token_num", 0) for reply in replies)
    return [(r["text"], r["output_ids"], *map(r["meta_info"].get, fields)) for r in replies], accepted


@pytest.mark.parametrize("algorithm", ["NGRAM", "AUTO", "EAGLE", "EAGLE3", "STANDALONE"])
@settings(max_examples=4)
@given(
    form=st.sampled_from([{}, {"kv_cache_dtype": "fp8"}, {"quantization": "int8"}]),
    chunk=st.sampled_from([200, 13, 64]),
    pool_tokens=st.sampled_from([4096, 320]),
    sizes=st.sampled_from([(5, 8, 64), (3, 1, 4), (None, None, 9)]),
)
def test_no_drafter_changes_a_bit_in_any_mix(files, always_guessing, algorithm, form, chunk, pool_tokens, sizes):
    flags = form | {"lora_paths": [f"mine={files['adapter']}"]}
    with headrace.Engine(files["target"], speculative_algorithm="NONE", **flags) as engine:
        wanted, accepted = answers(engine)
        assert not accepted
    names = "num_steps", "eagle_topk", "num_draft_tokens"
    flags |= {f"speculative_{name}": size for name, size in zip(names, sizes, strict=True)}
    flags |= {"speculative_algorithm": algorithm, "speculative_draft_model_path": files.get(algorithm)}
    with headrace.Engine(files["target"], chunked_prefill_size=chunk, max_total_tokens=pool_tokens, **flags) as engine:
        has_copy = algorithm == "AUTO" and "quantization" not in form
        assert engine.get_server_info()["plan"]["drafts_with_a_copy"] == has_copy
        for _ in ("cold", "warm"):
            ours, accepted = answers(engine)
            assert ours == wanted
            assert accepted > 20


@pytest.mark.parametrize(
    ("version", "config"),
    [(1, {}), (3, {}), (3, {"eagle_config": {"eagle_aux_hidden_state_layer_ids": [0, 4, 2]}})],
)
def test_eagle_heads_give_the_logits_of_a_plain_implementation(version, config, tmp_path):
    head = save_eagle(tmp_path / "head", version, pickled=version == 1, **config)
    assert_drafts_plainly(save_target(tmp_path / "target"), head, new_tokens=30)


@pytest.mark.parametrize(
    ("case", "dtype"), [("llama-tied-biased", torch.bfloat16), ("llama-odd-sizes", torch.float16), ("mixtral", None)]
)
def test_the_4_bit_copy_is_near_the_model(always_guessing, case, dtype, tmp_path):
    save_model(tmp_path, CASES[case][0], dtype or torch.float32, **CASES[case][1])
    with real_driver(tmp_path, speculative_algorithm="AUTO") as driver:
        trials = Trials(driver.backend, driver.capacity, VOCAB)
        step = trials.step(60, logit_rows=60)
        copy = dataclasses.replace(trials, on_draft=True).run(step, 1)
    exact = reference_logprobs(load_reference(tmp_path), step.tokens.tolist())
    assert 0.01 < np.abs(exact[np.arange(60), copy.tokens] - copy.logprobs).mean() < 0.6


def test_an_illegal_guess_is_an_ordinary_miss_for_thirty_clients(tiny, always_guessing):
    """The first request teaches the drafter a text that the others' grammar forbids."""
    pattern = r"(the (object|type) [0-9]{2} ){3}"
    with headrace.Engine(tiny) as engine, ThreadPoolExecutor(30) as pool:
        engine.generate("the type", SEEDED | {"regex": "(the (object|type) is ){6}"})
        asked = [SEEDED | {"regex": pattern, "sampling_seed": seed, "max_new_tokens": 99} for seed in range(30)]
        replies = list(pool.map(partial(engine.generate, "the type is the object is "), asked))
    assert all(re.fullmatch(pattern, reply["text"]) for reply in replies)
    assert sum(reply["meta_info"]["spec_draft_token_num"] for reply in replies) > 30


def test_the_earliest_end_in_an_accepted_run_wins(tiny, always_guessing):
    def endings(engine, whole):
        stops = [{"stop": whole["text"][25:28]}, {"stop_token_ids": [whole["output_ids"][12]]}, {}]
        asked = [GREEDY | stop | {"max_new_tokens": most} for stop in stops for most in (5, 13, 14, 30)]
        replies = [engine.generate("one", params, return_logprob=True) for params in asked]
        fields = "finish_reason", "completion_tokens", "output_token_logprobs"
        return [(r["text"], r["output_ids"], *map(r["meta_info"].get, fields)) for r in replies]

    with headrace.Engine(tiny) as engine, headrace.Engine(tiny, speculative_algorithm="NONE") as plain:
        whole, again = (engine.generate("one", GREEDY) for _ in range(2))
        assert again["meta_info"]["spec_accept_length"] > 4
        assert endings(engine, whole) == endings(plain, whole)
        assert engine.get_server_info()["internal_states"][0]["avg_spec_accept_length"] > 2


def test_what_is_learned_is_kept_apart_by_salt_and_flushed_with_the_cache(tiny, always_guessing):
    def steps(salt):
        return engine.generate("one", GREEDY, cache_salt=salt)["meta_info"]["spec_verify_ct"]

    with headrace.Engine(tiny, speculative_algorithm="NGRAM") as engine:
        first = steps("mine")
        assert steps("mine") < first / 3
        assert steps("yours") > first * 0.8
        engine.flush_cache()
        assert steps("mine") == first


def seconds_on_a_clock(driver, true_seconds, sampling, stall=0.0):
    """Of 1,500 tokens, and the guesses for them. The drafter was told that guesses are nearly free."""
    now, told = [0.0], StepCosts([1, 64], [0.010, 0.012], 0.0, 0.0)
    drafter = open_drafter(dataclasses.replace(driver.opened, costs=told))
    forward, stalls = driver.backend.forward, iter([0, stall])

    def timed_forward(step):
        now[0] += true_seconds(len(step.tokens))
        forward(step)

    def clock():
        now[0] += 2e-5 + next(stalls, 0)
        return now[0]

    drafter._clock, driver.backend.forward = clock, timed_forward
    timed = Driver(driver.backend, driver.capacity, drafter)
    for seed in range(3):
        timed.run(Submit(seed, [5], 500, sampling=Sampling(seed=seed, **sampling)))
    return now[0] - stall, timed.core.state().guesses


@pytest.mark.parametrize("sampling", [{"temperature": 50.0}, {"temperature": 1.0, "top_k": 2}])
def test_guesses_that_turn_out_not_to_pay_are_dropped(tiny, sampling):
    with real_driver(tiny, speculative_algorithm="NGRAM") as driver:
        seconds, _ = seconds_on_a_clock(driver, lambda tokens: 0.005 + 0.005 * tokens, sampling)
    assert seconds < 1500 * 0.010 / 0.97


def test_guesses_that_pay_are_taken_even_after_a_stall(tiny):
    with real_driver(tiny, speculative_algorithm="NGRAM") as driver:
        seconds, guesses = seconds_on_a_clock(driver, lambda tokens: 0.010 + tokens / 3e4, {}, stall=2.0)
    assert seconds < 1500 * 0.010 / 1.5
    assert guesses > 1000


@given(st.lists(st.lists(st.floats(0.01, 1), max_size=5), min_size=1, max_size=3), st.integers(0, 9), st.floats(1, 3))
def test_the_budget_takes_the_best_of_all_choices(chains, spare, speed_up):
    curve = Curve(StepCosts([1, 4, 8, 32], [0.010, 0.0105, 0.016, 0.06], 0.0, 0.0))
    chances = np.array([np.cumprod([1, *chain, *[0] * (5 - len(chain))]) for chain in chains], np.float32)
    budget = Budget(curve, len(chains), 0.0, spare, np.zeros(len(chains)), speed_up)
    choice = budget.choose(chances, np.array([len(chain) for chain in chains]))

    def profit(counts):
        seconds = curve.seconds(len(chains) + sum(counts), 0) - budget.plain_seconds
        return (
            sum(own[1 : count + 1].sum() for own, count in zip(chances, counts, strict=True)) - budget.worth * seconds
        )

    possible = [counts for counts in np.ndindex(*(len(chain) + 1 for chain in chains)) if sum(counts) <= spare]
    assert choice.counts.sum() <= spare
    assert profit(choice.counts) == pytest.approx(max(map(profit, possible)), abs=1e-5)


def test_the_table_has_the_models_guesses_and_is_rebuilt_when_damaged(tmp_path, monkeypatch):
    folder, builds = save_model(tmp_path / "model"), []
    with real_driver(folder) as driver:
        monkeypatch.setenv("HEADRACE_CACHE", str(tmp_path / "cache"))
        load = partial(
            table.first_guesses, Trials(driver.backend, driver.capacity, VOCAB), "key", lambda: builds.append(1)
        )
        first, kept = load(), load()
        (file,) = (tmp_path / "cache").rglob("*.bin")
        file.write_bytes(file.read_bytes()[:-9] + bytes(9))
        assert np.array_equal(first, kept) and np.array_equal(first, load()) and len(builds) == 2
    for token in (3, VOCAB - 1):
        wanted = np.exp(reference_logprobs(load_reference(folder), [0, token])[1])
        np.testing.assert_allclose(first.chances[token], np.sort(wanted)[:-8:-1], atol=1e-4)
        assert first.tokens[token, 0] == wanted.argmax()


@pytest.mark.parametrize(
    ("algorithm", "draft", "words"),
    [
        ("EAGLE", None, "needs --speculative-draft-model-path"),
        ("NONE", "EAGLE3", "has no use for"),
        ("EAGLE", "EAGLE3", "holds a draft for --speculative-algorithm EAGLE3"),
        ("AUTO", {"fc_norm": True}, "fc_norm"),
        ("AUTO", {"target_hidden_size": 64}, "another hidden_size"),
        ("AUTO", {"eagle_config": {"eagle_aux_hidden_state_layer_ids": [1, 2, 9]}}, "the model has 6"),
    ],
)
def test_a_draft_that_cannot_serve_is_refused_with_the_cause(files, algorithm, draft, words, tmp_path):
    path = save_eagle(tmp_path / "head", 3, **draft) if isinstance(draft, dict) else files.get(draft)
    with pytest.raises(headrace.InputError, match=words):
        headrace.Engine(files["target"], speculative_algorithm=algorithm, speculative_draft_model_path=path)
