"""Whole models and the whole engine on the torch back end: plain, on the kernels, and over several ranks."""

import numpy as np
import pytest
import torch

from headrace.backends.torch.fused import FusedOps
from headrace.backends.torch.plain import PlainOps
from headrace.backends.torch.weights import load_weights
from headrace.checkpoint.folder import read_config
from headrace.checkpoint.pretrained import Safetensors
from headrace.engine.batch import pack
from headrace.engine.messages import Submit
from headrace.engine.request import Request, Rows
from headrace.errors import EngineError
from headrace.models import build_model
from headrace.models.sharding import Shard
from tests.accelerator import DEVICE, KERNEL_DTYPES, ON_GPU, TORCH
from tests.accelerator.checks import assert_gives_the_cpu_back_ends_tokens, assert_matches_transformers
from tests.support.checkpoints import load_reference, reference_logprobs, save_model
from tests.support.cores import real_driver
from tests.support.families import CASES, PROMPT, all_logprobs

# The interpreter is slow.
FUSED_CASES = CASES if ON_GPU else ["llama-tied-biased", "qwen3-yarn", "gemma3-capped", "qwen3-moe", "grok"]
FUSED_PROMPT = PROMPT if ON_GPU else PROMPT[:60]
# Several ranks on a GPU would need several GPUs, so they always run on gloo.
ON_GLOO = TORCH | {"device": "cpu"}


@pytest.mark.parametrize("case", CASES)
def test_the_plain_ops_match_transformers(case, tmp_path):
    assert_matches_transformers(case, tmp_path, **TORCH, kernels="plain")


@pytest.mark.parametrize("case", FUSED_CASES)
def test_the_kernels_match_transformers(case, tmp_path):
    assert_matches_transformers(case, tmp_path, FUSED_PROMPT, 2, **TORCH, kernels="triton", chunked_prefill_size=50)


@pytest.mark.parametrize(
    ("case", "ranks"),
    [
        ("llama-tied-biased", 2),
        ("llama-odd-sizes", 3),
        ("llama-wide-heads", 4),
        ("gemma3-capped", 4),
        ("llama-one-kv-head", 3),
    ],
)
def test_ranks_match_transformers_however_the_heads_divide(case, ranks, tmp_path):
    assert_matches_transformers(case, tmp_path, **ON_GLOO, tp_size=ranks)


@pytest.mark.parametrize(
    ("case", "ranks", "groups"), [("grok", 2, 1), ("grok", 4, 2), ("grok", 16, 1), ("mixtral", 2, 2)]
)
def test_experts_split_by_width_or_dealt_to_groups_of_ranks(case, ranks, groups, tmp_path):
    assert_matches_transformers(case, tmp_path, PROMPT[:60], 2, **ON_GLOO, tp_size=ranks, ep_size=groups)


@pytest.mark.skipif(ON_GPU, reason="needs the interpreter")
@pytest.mark.parametrize(("case", "groups"), [("llama-tied-biased", 1), ("mixtral", 2)])
def test_the_kernels_match_transformers_on_two_ranks(case, groups, tmp_path):
    assert_matches_transformers(case, tmp_path, PROMPT[:20], 2, **ON_GLOO, tp_size=2, ep_size=groups, kernels="triton")


@pytest.mark.parametrize(
    ("dtype", "kernels"), [(torch.bfloat16, "plain")] + [(dtype, "triton") for dtype in KERNEL_DTYPES[1:]]
)
def test_16_bits_are_about_as_close_to_float32_as_transformers_own(dtype, kernels, tmp_path):
    ids, ours = all_logprobs(save_model(tmp_path, "qwen3", dtype), FUSED_PROMPT, 2, **TORCH, kernels=kernels)
    exact, theirs = (reference_logprobs(load_reference(tmp_path, kind), ids) for kind in (torch.float32, dtype))
    assert np.abs(ours - exact).mean() <= 1.1 * np.abs(theirs - exact).mean()


@pytest.mark.parametrize("drafting", [False, True])
@pytest.mark.parametrize(
    "flags",
    [TORCH, ON_GLOO | {"tp_size": 2}, *[TORCH | {"disable_cuda_graph": True}] * ON_GPU],
    ids=["one-rank", "two-ranks", *["eager"] * ON_GPU],
)
def test_every_feature_at_once_gives_the_cpu_back_ends_tokens(on_the_cpu_back_end, flags, drafting):
    assert_gives_the_cpu_back_ends_tokens(*on_the_cpu_back_end, drafting, flags)


@pytest.mark.skipif(not ON_GPU, reason="needs CUDA graphs")
def test_graphs_and_eager_steps_of_every_size_agree_and_nothing_compiles_late(tmp_path):
    import triton

    folder, late = save_model(tmp_path), []
    with real_driver(folder, **TORCH, disable_radix_cache=True) as fused, real_driver(folder, backend="cpu") as cpu:
        triton.knobs.runtime.jit_post_compile_hook = lambda **details: late.append(details["repr"])
        try:
            for length in (1, 2, 3, 5, 9, 17, 31, 100, 257, 512, 513, 590):
                specs = [Submit(id_, PROMPT[id_:length], 3) for id_ in range(min(length, 1 + length % 5))]
                assert [r.tokens for r in fused.run(*specs)] == [r.tokens for r in cpu.run(*specs)]
        finally:
            triton.knobs.runtime.jit_post_compile_hook = None
    assert late == []


def test_the_check_at_start_passes_sound_kernels_and_catches_a_wrong_one(tmp_path, monkeypatch):
    folder = save_model(tmp_path, dtype=torch.float16, num_hidden_layers=1)
    with real_driver(folder, **TORCH, kernels="triton", disable_cuda_graph=True) as driver:
        driver.backend.check_kernels()
        monkeypatch.setattr(
            FusedOps, "gated_linear", lambda ops, h, weight, _: ops.linear(h, weight)[:, :160].contiguous()
        )
        with pytest.raises(EngineError, match="--kernels plain"):
            driver.backend.check_kernels()


def test_the_plain_ops_have_transformers_gradients(tmp_path):
    folder, ids = save_model(tmp_path), PROMPT[:16]
    model = build_model(read_config(folder))
    shard = Shard(model.config)
    weights = load_weights(model.table, Safetensors(folder, model), shard, np.dtype(np.float32), DEVICE, threads=1)
    first = weights.layers[0]["qkv"]
    first.weight.requires_grad_()
    state, ops = Rows(1, 16, 16), PlainOps(shard, DEVICE, torch.float32)
    state.seat(Request(Submit(0, ids, 0)), [0], 0)
    step = ops.stage(pack(state, np.array([0]), np.array([16], np.int32)).step)
    kv = [torch.zeros((16, 2, 2, 32), device=DEVICE) for _ in model.attentions]
    logits = model.head(ops, weights, model.forward(ops, weights, kv, step)[0])
    torch.nn.functional.cross_entropy(logits[:-1], torch.tensor(ids[1:], device=DEVICE)).backward()

    reference = load_reference(folder)
    reference(torch.tensor([ids]), labels=torch.tensor([ids])).loss.backward()
    attention = reference.model.layers[0].self_attn
    wanted = torch.cat([module.weight.grad for module in (attention.q_proj, attention.k_proj, attention.v_proj)])
    torch.testing.assert_close(first.weight.grad.cpu(), wanted, atol=1e-5, rtol=1e-3)
