"""Adapters that peft made and saved, and what peft makes of them."""

import numpy as np
import peft
import torch

from headrace.checkpoint.peft import read_adapter
from headrace.checkpoint.tensors import dtype_named
from headrace.engine.messages import LogprobRequest, Submit
from headrace.frontend.sources import fetch_sources
from headrace.models.adapters import AdapterRoom
from headrace.options import Options
from tests.support.checkpoints import VOCAB, load_reference, reference_logprobs
from tests.support.cores import real_driver
from tests.support.families import PROMPT

SETTINGS = {
    "everywhere": {"r": 16, "lora_alpha": 24, "target_modules": "all-linear"},
    "q-and-v": {"r": 4, "lora_alpha": 4, "use_rslora": True, "target_modules": ["q_proj", "v_proj"]},
    "patterns": {
        "r": 8,
        "target_modules": r".*\.(k|o|up|down)_proj",
        "rank_pattern": {"layers.1.self_attn.k_proj": 3, "up_proj": 20},
        "alpha_pattern": {"^model.layers.0.mlp.down_proj": 30, "down_proj": 2},
    },
}


def save_adapter(folder, base, seed=0, **settings):
    torch.manual_seed(seed)
    model = peft.get_peft_model(load_reference(base), peft.LoraConfig(**settings))
    for name, parameter in model.named_parameters():
        if "lora_B" in name:
            parameter.data.normal_(std=0.15)
    model.save_pretrained(folder)
    return folder


def with_adapter(base, adapter):
    return peft.PeftModel.from_pretrained(load_reference(base), adapter) if adapter else load_reference(base)


def give_to(driver, base, folders, dtype="float32"):
    """Their keys."""
    model, room = fetch_sources(Options(str(base))).model, AdapterRoom(1, 1024)
    adapters = [read_adapter(folder, model, room, dtype_named(dtype), False) for folder in folders]
    driver.core.scheduler.adapters.library |= {adapter.key: adapter for adapter in adapters}
    return [adapter.key for adapter in adapters]


def assert_any_mix_matches_peft(folder, base, twin, length=40, tolerance=1e-3, **flags):
    """Three adapters and the base, twice each, through two slots. `twin` is the base as transformers can load it."""
    folders = [save_adapter(folder / name, twin, **settings) for name, settings in SETTINGS.items()]
    everything = LogprobRequest(probes=list(range(VOCAB)), prompt_from=1)
    with real_driver(base, max_lora_rank=20, max_loras_per_batch=2, **flags) as driver:
        choices = list(zip([None, *give_to(driver, base, folders)], [None, *folders], strict=True)) * 2
        specs = [
            Submit(i, PROMPT[i : length + 2 * i], 2, logprobs=everything, adapter=key)
            for i, (key, _) in enumerate(choices)
        ]
        results = driver.run(*specs)
    for spec, result, (_, adapter) in zip(specs, results, choices, strict=True):
        ours = np.array([score.probes for score in result.prompt_scores + result.scores])
        wanted = reference_logprobs(with_adapter(twin, adapter), spec.prompt + result.tokens[:-1])
        np.testing.assert_allclose(ours, wanted, atol=tolerance)
