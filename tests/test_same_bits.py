"""On the CPU, tokens and logprobs are the same to the bit whatever the batch, chunks, cache, guesses or threads."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from headrace.engine.messages import LogprobRequest, Submit
from tests.support.checkpoints import VOCAB, save_model
from tests.support.cores import knowing_drafter, real_driver
from tests.support.workloads import requests

MODELS = {
    "llama-bf16": ("llama", torch.bfloat16, {}),
    "gemma-f16": ("gemma3_text", torch.float16, {"sliding_window": 100, "sliding_window_pattern": 2, "head_dim": 24}),
    "grok-bf16": ("grok", torch.bfloat16, {"num_local_experts": 3}),
    "qwen-f32": ("qwen2", torch.float32, {"num_attention_heads": 14, "hidden_size": 70}),
}


def answer(result):
    return result.tokens, result.finish, result.scores, result.prompt_scores


@pytest.fixture(scope="module", params=MODELS)
def alone(request, tmp_path_factory):
    family, dtype, config = MODELS[request.param]
    folder = save_model(tmp_path_factory.mktemp("model"), family, dtype, **config)
    with real_driver(folder, threads=1, chunked_prefill_size=-1, disable_radix_cache=True) as driver:
        return folder, [answer(driver.run(spec)[0]) for spec in requests()]


@settings(max_examples=20)
@given(
    order=st.permutations(requests()),
    threads=st.sampled_from([1, 2, 3, 7]),
    chunk=st.sampled_from([5, 13, 64, 200, 1000]),
    running=st.sampled_from([1, 3, 16]),
    pool_tokens=st.sampled_from([700, 4096]),
    drafting=st.booleans(),
    preempt_every=st.sampled_from([None, 9]),
)
def test_any_mix_gives_the_bits_of_a_lone_cold_run(
    alone, order, threads, chunk, running, pool_tokens, drafting, preempt_every
):
    folder, wanted = alone
    sequences = [spec.prompt + tokens for spec, (tokens, *_) in zip(requests(), wanted, strict=True)]
    drafter = knowing_drafter(sequences, VOCAB) if drafting else None
    sizes = {"chunked_prefill_size": chunk, "max_running_requests": running, "max_total_tokens": pool_tokens}
    with real_driver(folder, drafter, threads=threads, **sizes) as driver:
        for _ in ("cold", "warm"):
            results = driver.run(*order, preempt_every=preempt_every)
            assert [answer(result) for result in results] == [wanted[spec.id] for spec in order]


@pytest.mark.parametrize("threads", [1, 2])
def test_reading_a_shared_prefix_once_gives_the_same_bits(alone, threads):
    stem = requests()[-1].prompt
    lengths = [590] * 9 + [520, 300, 590, 20, 590, 590, 250, 250, 510, 510, 510]
    specs = [Submit(i, [*stem[:length], i], 12, logprobs=LogprobRequest()) for i, length in enumerate(lengths)]
    with real_driver(alone[0], threads=threads) as driver:
        wanted = [answer(driver.run(spec)[0]) for spec in specs]
        assert [answer(result) for result in driver.run(*specs)] == wanted
    drafter = knowing_drafter([spec.prompt + own[0] for spec, own in zip(specs, wanted, strict=True)], VOCAB, 0, 12)
    with real_driver(alone[0], drafter, threads=threads) as driver:
        assert [answer(result) for result in driver.run(*specs)] == wanted


def test_right_guesses_save_steps(alone):
    folder, wanted = alone
    spec = requests()[2]
    with real_driver(folder, knowing_drafter([spec.prompt + wanted[2][0]], VOCAB)) as driver:
        assert answer(driver.run(spec)[0]) == wanted[2]
        assert driver.core.state().steps < len(wanted[2][0]) / 3
