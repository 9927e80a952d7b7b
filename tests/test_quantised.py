"""Quantised safetensors and quantising on load, on the CPU back end. tests/accelerator has the others."""

import json
import os
import re

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file

import headrace
from headrace.checkpoint.codes import Coded, dequantise, recode
from headrace.checkpoint.slabs import input_order, slabs
from headrace.checkpoint.slabs import read_coded as read_held
from headrace.models.coding import Coding, common_coding
from headrace.options import Options
from headrace.worker import set_up
from tests.support.checkpoints import PROSE, SMOL, edit_json, load_reference, reference_logprobs, save_model
from tests.support.families import PROMPT, all_logprobs
from tests.support.quantised import FORMATS, save_quantised


@pytest.mark.parametrize("case", FORMATS)
def test_each_reader_gives_its_packages_weights_on_every_rank(case, tmp_path, logged):
    quantised, twin = save_quantised(tmp_path, case)
    setup, wanted = set_up(Options(), quantised), load_file(twin / "model.safetensors")
    assert "headrace" not in logged.text
    for weight in setup.model.table.layers[1].values():
        assert bool(weight.coding) == ("_proj" in weight.parts[0].name)
        for shard in setup.model.shard(0, 3, 3 if "experts" in case else 1).all_ranks() if weight.coding else []:
            for slab in slabs(weight.parts, shard):
                *expert, rows, columns = slab.source
                matrix, coding = slab.tensor.matrix(expert[0].start if expert else 0), shard.coding(weight)
                width = shard.cut(matrix.axes[1]).size
                held = dequantise(read_held(setup.source, slab, coding, width), slice(0, width), coding)
                own = wanted[matrix.name].numpy()[rows, setup.source.order(matrix)[columns]]
                np.testing.assert_allclose(held, np.pad(own, ((0, 0), (0, width - own.shape[1]))), rtol=1e-5, atol=1e-7)


@pytest.mark.parametrize("case", ["gptq", "gptq-experts-act-order", "w8a16", "fp8-blocks"])
def test_float32_gives_the_logits_of_the_dequantised_weights(case, tmp_path):
    quantised, twin = save_quantised(tmp_path, case)
    ids, ours = all_logprobs(quantised, PROMPT[:230])
    np.testing.assert_allclose(ours, reference_logprobs(load_reference(twin), ids), atol=1e-3)


@pytest.mark.parametrize("case", ["gptq-act-order", "gptq-v2-8-bits", "fp8-by-rows"])
def test_16_bits_with_rounded_inputs_err_at_most_twice_as_much_as_transformers_own(case, tmp_path):
    quantised, twin = save_quantised(tmp_path, case)
    ids, ours = all_logprobs(quantised, PROMPT[:230], dtype="bfloat16")
    exact, theirs = (reference_logprobs(load_reference(twin, kind), ids) for kind in (torch.float32, torch.bfloat16))
    assert np.abs(ours - exact).mean() <= 2 * np.abs(theirs - exact).mean()


codings = st.builds(
    Coding, st.sampled_from([2, 3, 4, 5, 6, 8]), st.sampled_from([0, 16, 32, 96, 256]), has_zeros=st.booleans()
)


@settings(max_examples=200)
@given(codings, codings, st.integers(0, 2), st.integers(1, 400), st.integers(0, 70))
def test_widening_and_padding_change_no_weight(stored, other, first_block, count, padding):
    held, generator = common_coding([stored, other]), np.random.default_rng(count)
    columns = slice(128 * first_block, 128 * first_block + count)
    shape = 3, stored.groups(columns.stop) - (columns.start // stored.group if stored.group else 0)
    zeros = generator.integers(0, 1 << stored.bits, shape) if stored.has_zeros else None
    block = Coded(
        generator.integers(0, 1 << stored.bits, (3, count), np.uint8), generator.random(shape).astype("f2"), zeros
    )
    wider = dequantise(recode(block, columns, stored, held, count + padding), slice(0, count + padding), held)
    np.testing.assert_array_equal(wider, np.pad(dequantise(block, columns, stored), ((0, 0), (0, padding))))


@pytest.mark.parametrize("width", [29_568, 29_696])
def test_qwen2_72b_is_cut_between_groups_on_four_ranks(width, tmp_path):
    sizes = {"hidden_size": 8192, "num_attention_heads": 64, "num_key_value_heads": 8, "vocab_size": 152_064}
    config = sizes | {"architectures": ["Qwen2ForCausalLM"], "num_hidden_layers": 1, "intermediate_size": width}
    config["quantization_config"] = {"quant_method": "gptq", "bits": 4, "group_size": 128, "sym": True}
    (tmp_path / "config.json").write_text(json.dumps(config))
    setup = set_up(Options(load_format="dummy", tp_size=4), tmp_path)
    down = setup.model.table.layers[0]["down"]
    cuts = [shard.cut(down.parts[0].axes[1]) for shard in setup.shard(0).all_ranks()]
    assert [cut.start for cut in cuts] + [cuts[-1].end] == [0, 7424, 14_848, 22_272, width]
    assert setup.shard(0).coding(down).group == 128
    assert input_order(setup.source, down, setup.shard(3))[0] == 22_272


def perplexity(**flags):
    with headrace.Engine(SMOL, speculative_algorithm="NONE", **flags) as engine:
        texts = [PROSE[start : start + 3000] for start in range(0, 18_000, 3000)]
        replies = engine.generate(texts, {"max_new_tokens": 0}, return_logprob=True, logprob_start_len=0)
        info = engine.get_server_info()
    logprobs = [entry[0] for reply in replies for entry in reply["meta_info"]["input_token_logprobs"][1:]]
    return (
        np.exp(-np.mean(logprobs)),
        info["weights_bytes_per_device"][0],
        info["kv_cache_bytes"] / info["max_total_num_tokens"],
    )


@pytest.fixture(scope="module")
def unquantised():
    return perplexity()


@pytest.mark.parametrize(
    ("flags", "most_loss", "weights", "kv"),
    [
        ({"quantization": "int8"}, 0.01, 0.516, 1),
        ({"quantization": "int4"}, 0.3, 0.331, 1),
        ({"quantization": "fp8"}, 0.02, 0.608, 1),
        ({"kv_cache_dtype": "fp8"}, 0.01, 1, 0.5),
    ],
)
def test_what_rounding_costs_a_real_model_and_what_it_saves(unquantised, flags, most_loss, weights, kv):
    ratios = np.divide(perplexity(**flags), unquantised)
    assert 0.99 < ratios[0] < 1 + most_loss
    assert ratios[1:] == pytest.approx([weights, kv], abs=0.005)


def test_an_older_gptq_checkpoint_and_the_flags_that_name_it(tmp_path):
    quantised, _ = save_quantised(tmp_path, "gptq")
    wanted, tensors = set_up(Options(), quantised).model.table, load_file(quantised / "model.safetensors")
    assert set_up(Options(quantization="gptq_marlin"), quantised).model.table == wanted
    (quantised / "quantize_config.json").write_text(json.dumps(FORMATS["gptq"][3]))
    edit_json(quantised / "config.json", ["quantization_config"])
    save_file(
        {name: tensor for name, tensor in tensors.items() if "g_idx" not in name}, quantised / "model.safetensors"
    )
    assert set_up(Options(), quantised).model.table == wanted


def test_parts_that_cannot_be_one_quantised_matrix_are_expanded_and_that_is_said(tmp_path, logged):
    quantised, twin = save_quantised(tmp_path, "gptq")
    tensors, module = load_file(quantised / "model.safetensors"), "model.layers.0.self_attn.v_proj"
    tensors = {name: tensor for name, tensor in tensors.items() if not name.startswith(module) or "bias" in name}
    tensors[f"{module}.weight"] = load_file(twin / "model.safetensors")[f"{module}.weight"]
    save_file(tensors, quantised / "model.safetensors")
    ids, ours = all_logprobs(quantised, PROMPT[:30])
    np.testing.assert_allclose(ours, reference_logprobs(load_reference(twin), ids), atol=1e-3)
    assert "3 matrices" in logged.text


def refusal(folder, **flags):
    with pytest.raises(headrace.InputError) as caught:
        headrace.Engine(folder, skip_tokenizer_init=True, **flags)
    assert "\n" not in str(caught.value)
    return str(caught.value)


@pytest.mark.parametrize(
    ("case", "changes", "named"),
    [
        ("gptq", {"bits": 8}, r"\[48, 192\] for .*q_proj.qweight, but .*model.safetensors has \[24, 192\]"),
        ("gptq", {"group_size": 32}, r"q_proj.scales, but .*model.safetensors"),
        ("gptq", {"checkpoint_format": "gptq_v2"}, r"qzeros in .*model.safetensors does not agree"),
        ("gptq", {"bits": 3}, r"config.json.*bits"),
        ("gptq", {"checkpoint_format": "marlin"}, "marlin"),
        ("gptq", {"quant_method": "awq"}, r"q_proj.qweight, but .*model.safetensors"),
        ("gptq", {"quant_method": "fp8"}, "no tensor .*q_proj.weight.*packed form"),
        ("awq", {"version": "gemv"}, "gemv"),
        ("w4a16", {"format": "nvfp4-pack-quantized"}, "nvfp4"),
        ("w4a16", {"transform_config": {"config_groups": {}}}, "transform_config"),
        ("fp8-blocks", {"weight_block_size": [128, 128]}, r"weight_scale_inv, but .*model.safetensors"),
        ("fp8", {"quant_method": "gptq", "bits": 4}, r"q_proj.weight in .*model.safetensors is F8_E4M3"),
    ],
)
def test_a_config_that_does_not_match_is_refused_with_the_file_and_the_tensor(case, changes, named, tmp_path):
    quantised, _ = save_quantised(tmp_path, case)
    settings = json.loads((quantised / "config.json").read_text())["quantization_config"]
    edit_json(quantised / "config.json", quantization_config=settings | changes)
    assert re.search(named, refusal(quantised))


def test_a_truncated_file_names_the_tensor_where_it_ends(tmp_path):
    file = save_quantised(tmp_path, "awq")[0] / "model.safetensors"
    os.truncate(file, file.stat().st_size - 100)
    assert re.search(r"model.safetensors is cut short in model\.layers\.\S+scales", refusal(file.parent))


def test_flags_that_do_not_suit_the_checkpoint(tmp_path):
    quantised, twin = save_quantised(tmp_path, "gptq-experts-act-order")
    assert "quantised with gptq" in refusal(quantised, quantization="fp8")
    assert "not quantised" in refusal(twin, quantization="awq")
    assert "--dtype bfloat16" in refusal(twin, kv_cache_dtype="bf16")
    with pytest.raises(headrace.InputError, match="Use --ep-size 2"):
        set_up(Options(tp_size=2), quantised)


def test_weights_that_are_not_numbers_are_not_quantised_into_some(tmp_path):
    tensors = load_file(file := save_model(tmp_path) / "model.safetensors")
    tensors["model.layers.1.mlp.up_proj.weight"][3, 5] = torch.nan
    save_file(tensors, file)
    assert "layers.1.mlp.up_proj.weight has values that are not numbers" in refusal(tmp_path, quantization="int8")
