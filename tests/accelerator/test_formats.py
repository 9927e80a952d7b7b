"""Quantised weights, 8-bit KV, adapters and embeddings on the torch and XLA back ends."""

import numpy as np
import pytest

from headrace.backends.xla import rig
from tests.accelerator import DEVICE, ON_GPU, TORCH
from tests.support.adapters import assert_any_mix_matches_peft
from tests.support.checkpoints import load_reference, reference_logprobs, save_model
from tests.support.embeddings import assert_embeds_as_sentence_transformers, save_embedder
from tests.support.families import PROMPT, all_logprobs
from tests.support.gguf_files import save_mixed_gguf
from tests.support.quantised import FORMATS, save_quantised

XLA = {
    "backend": "xla",
    "device": DEVICE.type,
    "max_total_tokens": 1024,
    "chunked_prefill_size": 24,
    "max_running_requests": 4,
}
WAYS = {
    "plain": TORCH | {"kernels": "plain"},
    "triton": TORCH | {"kernels": "triton"},
    "gloo": TORCH | {"device": "cpu", "tp_size": 2},
    "xla": XLA,
    "mesh": XLA | {"device": "cpu", "tp_size": 2},
    "pallas": XLA | {"device": "cpu", "kernels": "pallas"},
}


@pytest.fixture(autouse=True)
def one_size_of_step(monkeypatch):
    monkeypatch.setattr(rig, "token_sizes", lambda most, *_: [most + -most % 32])


def assert_matches(path, twin, way, tolerance=1e-3, **flags):
    ids, ours = all_logprobs(path, PROMPT[:20], 2, **WAYS[way], **flags)
    np.testing.assert_allclose(ours, reference_logprobs(load_reference(twin), ids), atol=tolerance)


@pytest.mark.parametrize(
    ("way", "case"),
    [
        *(("plain", case) for case in FORMATS),
        *(("triton", case) for case in (FORMATS if ON_GPU else ["gptq-experts-act-order", "fp8-experts"])),
        ("gloo", "gptq-act-order"),
        ("mesh", "gptq-experts"),
        ("mesh", "gptq-by-rows"),
        ("xla", "gptq-experts-act-order"),
        ("pallas", "fp8-blocks"),
    ],
)
def test_the_logits_of_the_dequantised_weights(way, case, tmp_path):
    assert_matches(*save_quantised(tmp_path, case), way)


@pytest.mark.parametrize("way", ["plain", "mesh", "pallas", *["triton"] * ON_GPU])
def test_a_gguf_file_of_many_types(way, tmp_path):
    assert_matches(save_mixed_gguf(tmp_path), tmp_path, way, 0.02, dtype="float32", skip_tokenizer_init=True)


@pytest.mark.parametrize(
    ("way", "flags"),
    [
        ("plain", {"quantization": "int4"}),
        ("mesh", {"quantization": "int4"}),
        ("xla", {"quantization": "fp8", "kv_cache_dtype": "fp8"}),
        ("triton", {"kv_cache_dtype": "fp8"}),
        ("plain", {"kv_cache_dtype": "fp8"}),
    ],
)
def test_rounding_on_load_and_in_the_cache_is_the_cpu_back_ends(way, flags, tmp_path):
    folder = save_model(tmp_path)
    (_, wanted), (_, exact) = (all_logprobs(folder, PROMPT[:30], 1, backend="cpu", **own) for own in (flags, {}))
    _, ours = all_logprobs(folder, PROMPT[:30], 1, **WAYS[way], **flags)
    assert np.abs(ours - wanted).mean() < np.abs(exact - wanted).mean() / 3


@pytest.mark.parametrize("way", ["plain", "gloo", "mesh", *["triton"] * ON_GPU])
def test_adapters_on_a_quantised_base_match_peft(way, tmp_path):
    assert_any_mix_matches_peft(tmp_path, *save_quantised(tmp_path, "gptq-act-order"), **WAYS[way])


def test_adapters_on_the_kernels(tmp_path):
    base = save_model(tmp_path / "base", hidden_size=48, intermediate_size=32, num_key_value_heads=1)
    assert_any_mix_matches_peft(tmp_path, base, base, length=1, **WAYS["triton"])


@pytest.mark.parametrize("way", ["plain", "mesh", *["triton"] * ON_GPU])
def test_embeddings(way, tmp_path):
    assert_embeds_as_sentence_transformers(*save_embedder(tmp_path, "mean"), **WAYS[way])
