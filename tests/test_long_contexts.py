"""Double Sparsity and `headrace calibrate` on the CPU, and finding shared prefixes."""

import json
import math
import re
import subprocess

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import AutoTokenizer
from transformers.models.llama import modeling_llama

import headrace
from headrace.drafts.opening import open_drafter
from headrace.engine.messages import LogprobRequest, Submit
from headrace.plan import planner
from tests.support.checkpoints import PROSE, VOCAB, load_reference, save_model, save_tokenizer
from tests.support.cores import Driver, fake_driver, knowing_drafter, real_driver
from tests.support.families import PROMPT, all_logprobs
from tests.support.servers import HEADRACE
from tests.support.sparsity import assert_is_sparse_as_specified, sparse_flags
from tests.support.workloads import requests


def answers(results):
    return [(result.tokens, result.scores, result.prompt_scores) for result in results]


@pytest.mark.parametrize("case", ["llama", "llama-odd-sizes", "llama-wide-heads", "gemma3"])
def test_replies_attend_to_the_specified_tokens(case, tmp_path):
    assert_is_sparse_as_specified(case, tmp_path)


@pytest.mark.parametrize(("family", "flags"), [("llama", {}), ("llama", {"kv_cache_dtype": "fp8"}), ("grok", {})])
def test_narrow_types_and_capped_scores_agree_with_plain_pytorch(family, flags, tmp_path):
    flags = flags | sparse_flags(save_model(tmp_path, family, torch.bfloat16)) | {"ds_heavy_token_num": 280}
    spec = Submit(0, PROMPT[:330], 0, logprobs=LogprobRequest(prompt_from=290), dense_tokens=1)
    logprobs = []
    for backend in ("cpu", "torch"):
        with real_driver(tmp_path, backend=backend, **flags) as driver:
            logprobs.append([score.logprob for score in driver.run(spec)[0].prompt_scores])
    assert np.abs(np.subtract(*logprobs)).mean() < (0.12 if "kv_cache_dtype" in flags else 0.05)


def test_with_every_token_kept_sparse_is_dense(tmp_path):
    flags = sparse_flags(save_model(tmp_path)) | {"ds_heavy_token_num": 600}
    assert np.array_equal(all_logprobs(tmp_path, **flags)[1], all_logprobs(tmp_path)[1])


@pytest.fixture(scope="module")
def alone(tmp_path_factory):
    folder = save_model(tmp_path_factory.mktemp("model"), dtype=torch.bfloat16)
    flags = sparse_flags(folder, threshold=250)
    with real_driver(folder, threads=1, chunked_prefill_size=-1, disable_radix_cache=True, **flags) as driver:
        return folder, flags, [driver.run(spec)[0] for spec in requests()]


@settings(max_examples=8)
@given(st.sampled_from([1, 3]), st.sampled_from([7, 200]), st.sampled_from(["none", "knowing", "copy"]), st.booleans())
def test_any_mix_gives_the_bits_of_a_lone_run(alone, threads, chunk, guesses, preempts):
    folder, flags, wanted = alone
    flags = flags | {"threads": threads, "chunked_prefill_size": chunk, "max_total_tokens": 2000}
    drafter = knowing_drafter([spec.prompt + own.tokens for spec, own in zip(requests(), wanted, strict=True)], VOCAB)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(planner, "_MOST_COPY_COST", math.inf)
        with real_driver(folder, speculative_algorithm="AUTO", **flags) as usual:
            drafters = {"none": None, "knowing": drafter, "copy": open_drafter(usual.opened, is_free=True)}
            driver = Driver(usual.backend, usual.capacity, drafters[guesses])
            for _ in ("cold", "warm"):
                assert answers(driver.run(*requests(), preempt_every=9 * preempts)) == answers(wanted)


def test_only_what_was_computed_densely_is_cached_or_found(alone):
    folder, flags, _ = alone
    first = Submit(0, PROMPT[:300], 100, logprobs=LogprobRequest())
    with real_driver(folder, **flags) as driver, real_driver(folder) as dense:
        (reply,) = driver.run(first)
        following = Submit(1, first.prompt + reply.tokens, 1, logprobs=LogprobRequest())
        (result,) = driver.run(following)
        assert (result.cached_tokens, answers([result])) == (300, answers(dense.run(following)))
        assert answers(driver.run(first, preempt_every=70)) == answers([reply])


@pytest.mark.parametrize(
    ("change", "flags", "words"),
    [
        (lambda text: text, {"enable_double_sparsity": False}, "needs --enable-double-sparsity"),
        (lambda text: text, {"ds_channel_config_path": None}, "headrace calibrate"),
        (lambda text: text, {"ds_heavy_channel_type": "k"}, "has no model.layers.0.self_attn.k_proj"),
        (lambda text: text, {"ds_heavy_channel_num": 33}, "more than a head's 32"),
        (lambda text: text, {"ds_heavy_token_num": 68}, "cannot be 68"),
        (lambda text: text.replace("31", "32"), {}, "different channels below 32"),
        (lambda text: text.replace("[[", "[[1], ["), {}, "has 7 heads"),
        (lambda text: text.replace("layers.1", "layers.2"), {}, "more than 2 layers"),
        (lambda text: text[:-9], {}, "not valid JSON"),
    ],
)
def test_flags_and_files_that_cannot_serve_are_refused(tiny, alone, change, flags, words, tmp_path):
    (path := tmp_path / "channels.json").write_text(change((alone[0] / "channels.json").read_text()))
    with pytest.raises(headrace.InputError, match=words):
        headrace.Engine(tiny, **alone[1] | {"ds_channel_config_path": path} | flags)


def test_calibration_ranks_channels_as_transformers_sees_them(tmp_path, monkeypatch):
    folder, seen = save_tokenizer(save_model(tmp_path / "model")), []
    (data := tmp_path / "text.txt").write_text("\ufeff" + PROSE)
    flags = "--data", data, "--output", (output := tmp_path / "channels.json"), "--blocks", "1"
    done = subprocess.run([*HEADRACE, "calibrate", folder, *flags, "--ds-heavy-channel-num", "8"], capture_output=True)
    assert done.returncode == 0, done.stderr
    dense, sparse = map(float, re.search(rb"256 of 1023 tokens.* from (\S+) to (\S+) ", done.stdout).groups())
    assert 0 < abs(sparse / dense - 1) < 0.2

    def rotate(q, k, *angles, rotate=modeling_llama.apply_rotary_pos_emb):
        rotated = rotate(q, k, *angles)
        seen.append({"q": q, "k": k, "qk": rotated[0] * rotated[1].repeat_interleave(3, dim=1)})
        return rotated

    monkeypatch.setattr(modeling_llama, "apply_rotary_pos_emb", rotate)
    load_reference(folder)(torch.tensor([AutoTokenizer.from_pretrained(folder).encode(PROSE)[:512]]))
    stored = json.loads(output.read_text())
    for layer, kind in ((layer, kind) for layer in (0, 1) for kind in ("q", "k", "qk")):
        order = torch.tensor(stored.pop(f"model.layers.{layer}.self_attn.{kind}_proj"))
        assert seen[layer][kind][0].abs().mean(dim=1).gather(1, order).diff().max() < 1e-4
    assert not stored


@settings(max_examples=15)
@given(st.lists(st.tuples(st.integers(0, 1), st.sampled_from([10, 240, 256, 300, 530])), min_size=2, max_size=6))
def test_spans_that_share_a_prefix_are_neighbours_and_are_named(wishes):
    driver = fake_driver(context_length=600, page_size=16, prefill_tokens=600)
    specs = [Submit(i, [stem] * length + [2, 3] * (i + 1), 12) for i, (stem, length) in enumerate(wishes)]
    driver.run(*specs)
    for step in driver.backend.steps:
        for first, end, entries in step.shared_runs:
            pages = step.page_table[first:end, : entries // 16]
            assert end - first > 1 and entries <= step.span_cached[first:end].min() and (pages == pages[0]).all()
    step = next(s for s in driver.backend.steps if len(s.tokens) == len(s.span_cached) == len(wishes))
    sharers = [sum(own == stem and length >= 256 for own, length in wishes) for stem in (0, 1)]
    assert sum(end - first for first, end, _ in step.shared_runs) == sum(count for count in sharers if count > 1)
