"""Every family against transformers, on tiny checkpoints that transformers saved."""

import json
import random

import numpy as np
import pytest
import torch
import transformers

from headrace.engine.messages import LogprobRequest, Submit
from tests.support.checkpoints import SIZES, VOCAB, edit_json, load_reference, randomise, reference_logprobs, save_model
from tests.support.cores import random_tree, real_driver
from tests.support.families import CASES, GEMMA, LLAMA3, PROMPT, all_logprobs


@pytest.mark.parametrize("case", CASES)
def test_float32_matches_transformers(case, tmp_path):
    family, config = CASES[case]
    ids, ours = all_logprobs(save_model(tmp_path, family, **config))
    np.testing.assert_allclose(ours, reference_logprobs(load_reference(tmp_path), ids), atol=1e-3)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("case", ["llama-odd-sizes", "mistral-window", "qwen2", "qwen3", "gemma3"])
def test_16_bits_are_as_close_to_float32_as_transformers_own(case, dtype, tmp_path):
    family, config = CASES[case]
    ids, ours = all_logprobs(save_model(tmp_path, family, dtype, shard_size="100KB", **config))
    exact, theirs = (reference_logprobs(load_reference(tmp_path, kind), ids) for kind in (torch.float32, dtype))
    assert np.abs(ours - exact).mean() <= np.abs(theirs - exact).mean()


def test_dtype_widens_a_checkpoint(tmp_path):
    ids, ours = all_logprobs(save_model(tmp_path, dtype=torch.bfloat16), dtype="float32")
    np.testing.assert_allclose(ours, reference_logprobs(load_reference(tmp_path), ids), atol=1e-3)


@pytest.mark.parametrize(
    ("family", "config", "older_keys"),
    [
        ("llama", {}, {"rope_theta": 777.0, "rope_scaling": LLAMA3 | {"original_max_position_embeddings": 64}}),
        ("qwen2", {}, {"rope_scaling": {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 256}}),
        (
            "gemma3_text",
            GEMMA,
            {"rope_theta": 3e4, "rope_local_base_freq": 99.0, "rope_scaling": {"rope_type": "linear", "factor": 8.0}}
            | {"sliding_window_pattern": 3},
        ),
    ],
)
def test_configs_in_the_older_spelling(family, config, older_keys, tmp_path):
    edit_json(save_model(tmp_path, family, **config) / "config.json", ["rope_parameters", "layer_types"], **older_keys)
    ids, ours = all_logprobs(tmp_path)
    np.testing.assert_allclose(ours, reference_logprobs(load_reference(tmp_path), ids), atol=1e-3)


def test_the_text_model_of_a_multimodal_gemma(tmp_path):
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.Gemma3Config(
        text_config=SIZES | GEMMA, vision_config=vision | {"image_size": 28}, mm_tokens_per_image=4
    )
    model = randomise(transformers.Gemma3ForConditionalGeneration(config))
    model.save_pretrained(tmp_path)
    ids, ours = all_logprobs(tmp_path)
    np.testing.assert_allclose(ours, reference_logprobs(model, ids), atol=1e-3)


def test_overrides_reach_the_model(tmp_path):
    overrides = {"num_hidden_layers": 1, "rope_theta": 123.0}
    ids, ours = all_logprobs(save_model(tmp_path), json_model_override_args=json.dumps(overrides))
    edit_json(tmp_path / "config.json", ["rope_parameters"], **overrides)
    np.testing.assert_allclose(ours, reference_logprobs(load_reference(tmp_path), ids), atol=1e-3)


@pytest.mark.parametrize(("case", "prefix_length"), [("llama", 47), ("llama", 254), ("qwen2-window", 31)])
def test_each_node_of_a_tree_sees_exactly_its_path(case, prefix_length, tmp_path):
    family, config = CASES[case]
    prompt, tree = PROMPT[: prefix_length + 1], random_tree(random.Random(1), VOCAB, 63, truth=range(20))
    with real_driver(save_model(tmp_path, family, **config), lambda _: tree) as driver:
        sample, seen = driver.backend.sample, []
        driver.backend.sample = lambda draws: seen.append(sample(draws)) or seen[-1]
        driver.run(Submit(0, prompt, 1, logprobs=LogprobRequest(probes=list(range(VOCAB)))))
    reference = load_reference(tmp_path)
    paths = [[], *([tree.tokens[node - 1] for node in path] for path in tree.paths())]
    wanted = [reference_logprobs(reference, prompt + path)[-1] for path in paths]
    np.testing.assert_allclose(seen[-1].probe_logprobs.reshape(64, VOCAB), wanted, atol=1e-3)
