"""The sampler against transformers' logits processors, and against its own definition."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file
from transformers.generation import logits_process

from headrace.engine.messages import LogprobRequest, Sampling, Submit
from headrace.engine.sampling import noise_keys
from tests.support.checkpoints import VOCAB, load_reference, save_model
from tests.support.cores import real_driver

PROMPT = [5, 9, 9, 200, 31, 5]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module", params=["cpu", "torch"])
def backend(request):
    return request.param


@pytest.fixture(scope="module")
def driver(folder, backend):
    with real_driver(folder, backend=backend) as driver:
        yield driver


@pytest.fixture(scope="module")
def reference(folder):
    return load_reference(folder)


@torch.no_grad()
def distribution(reference, output, sampling):
    ids = torch.tensor([PROMPT + output])
    logits = logits_process.RepetitionPenaltyLogitsProcessor(sampling.repetition_penalty)(
        ids, reference(ids).logits[:, -1]
    )
    counts = torch.bincount(torch.tensor(output, dtype=torch.long), minlength=VOCAB)
    logits -= counts * sampling.frequency_penalty + (counts > 0) * sampling.presence_penalty  # as OpenAI defines them
    for token, bias in sampling.logit_bias.items():
        logits[0, token] += bias
    warpers = [
        logits_process.TemperatureLogitsWarper(sampling.temperature or 1.0),
        logits_process.TopKLogitsWarper((sampling.top_k or VOCAB) if sampling.temperature else 1),
        logits_process.TopPLogitsWarper(sampling.top_p),
        logits_process.MinPLogitsWarper(sampling.min_p),
    ]
    return logits_process.LogitsProcessorList(warpers)(ids, logits)[0].double().softmax(-1).numpy()


def waits(seed, position):
    def mix(word):
        word = (word ^ word >> 16) * np.uint32(0x85EBCA6B)
        word = (word ^ word >> 13) * np.uint32(0xC2B2AE35)
        return word ^ word >> 16

    high, low = divmod(int(noise_keys(np.array([seed], np.uint64), np.array([position]))[0]), 2**32)
    bits = mix(mix(np.arange(VOCAB, dtype=np.uint32) ^ np.uint32(low)) + np.uint32(high))
    return -np.log1p(-(bits + 0.5) / 2**32)


@settings(max_examples=60)
@given(
    st.builds(
        Sampling,
        seed=st.integers(0, 2**64 - 1),
        temperature=st.sampled_from([0.0, 0.01, 0.6, 1.0, 2.0]),
        top_k=st.sampled_from([0, 2, 50, 699]),
        top_p=st.sampled_from([1.0, 0.95, 0.5, 0.01]),
        min_p=st.sampled_from([0.0, 0.1, 1.0]),
        frequency_penalty=st.sampled_from([0.0, 0.8, -2.0]),
        presence_penalty=st.sampled_from([0.0, 1.5, -2.0]),
        repetition_penalty=st.sampled_from([1.0, 1.4, 0.2]),
        logit_bias=st.sampled_from([{}, {9: 4.0, 17: 5.0, 3: -100.0}]),
    )
)
def test_each_token_wins_the_race_over_transformers_distribution(driver, reference, sampling):
    (result,) = driver.run(Submit(0, PROMPT, 8, sampling=sampling))
    for index, token in enumerate(result.tokens):
        probabilities = distribution(reference, result.tokens[:index], sampling)
        assert token == np.argmax(probabilities / waits(sampling.seed, len(PROMPT) + index))


@pytest.mark.parametrize("settings", [{"temperature": 1.0}, {"temperature": 0.7, "top_k": 30, "top_p": 0.8}])
def test_consecutive_seeds_follow_the_distribution(driver, reference, settings):
    draws = 8000
    results = driver.run(*(Submit(seed, PROMPT, 1, sampling=Sampling(seed, **settings)) for seed in range(draws)))
    counts = np.bincount([result.tokens[0] for result in results], minlength=VOCAB)
    wanted = draws * distribution(reference, [], Sampling(**settings))
    assert not counts[wanted == 0].any()
    common = wanted > 5
    chi_squared = ((counts - wanted)[common] ** 2 / wanted[common]).sum()
    assert abs(chi_squared - common.sum()) < 4 * np.sqrt(2 * common.sum())


def test_logprobs_are_the_models_own_whatever_the_settings(driver, reference):
    sampling = Sampling(temperature=0.3, top_k=2, logit_bias={7: 100.0})
    (result,) = driver.run(Submit(0, PROMPT, 1, sampling=sampling, logprobs=LogprobRequest(top=20)))
    wanted = np.log(distribution(reference, [], Sampling(temperature=1.0)))
    logprobs, tokens = zip(*result.scores[0].top, strict=True)
    assert result.tokens == [7]
    assert result.scores[0].logprob == pytest.approx(wanted[7], abs=1e-4)
    assert list(tokens) == np.argsort(-wanted)[:20].tolist()
    assert logprobs == pytest.approx(wanted[list(tokens)], abs=1e-4)


def test_min_tokens_holds_back_a_stop_for_exactly_so_long(driver):
    eager = Sampling(logit_bias={2: 100.0})
    (result,) = driver.run(Submit(0, PROMPT, 20, min_tokens=5, stop_ids=[2], sampling=eager))
    assert (result.tokens.index(2), len(result.tokens), result.finish) == (5, 6, "stop")


def test_a_request_that_meets_nan_fails_alone(tmp_path, backend):
    file = save_model(tmp_path) / "model.safetensors"
    tensors = load_file(file)
    tensors["model.embed_tokens.weight"][13] = float("nan")
    save_file(tensors, file)
    with real_driver(tmp_path, disable_radix_cache=True, backend=backend) as driver:
        (clean,) = driver.run(Submit(0, PROMPT, 3))
        poisoned, beside = driver.run(Submit(1, [13] * 40, 3), Submit(2, PROMPT, 3))
        after = driver.run(*(Submit(id_, PROMPT, 3) for id_ in range(3, 7)))  # on the pages that it left
    assert (poisoned.finish, poisoned.tokens) == ("error", [])
    assert [result.tokens for result in (beside, *after)] == [clean.tokens] * 5
