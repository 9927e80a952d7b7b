"""Checkpoints and options that cannot work are refused with the cause."""

import os
import shutil
import subprocess

import numpy as np
import pytest

import headrace
from headrace import host
from headrace.checkpoint.dummy import DummyTensors
from headrace.checkpoint.tensors import BFLOAT16
from headrace.models.weights import Axis, Stored
from tests.support.checkpoints import SMOL, edit_json
from tests.support.servers import HEADRACE


@pytest.fixture
def folder(tiny, tmp_path):
    return shutil.copytree(tiny, tmp_path / "model")


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"architectures": ["MambaForCausalLM"]}, "MambaForCausalLM is not supported"),
        ({"architectures": ["LlavaForConditionalGeneration"]}, "LlavaForConditionalGeneration is not supported"),
        ({"quantization_config": {"quant_method": "bitsandbytes"}}, "bitsandbytes"),
        ({"rope_parameters": {"rope_type": "longrope"}}, "longrope"),
        ({"hidden_act": "relu"}, "relu"),
        ({"hidden_size": "wide"}, "hidden_size"),
        ({"num_key_value_heads": 4}, "multiple of num_key_value_heads"),
        ({"intermediate_size": 128}, r"\[128, 96\] for .*gate_proj.weight, but .*model.safetensors has \[160, 96\]"),
        ({"num_hidden_layers": 3}, "no tensor model.layers.2"),
    ],
)
def test_a_config_that_cannot_be_served(folder, changes, named):
    edit_json(folder / "config.json", **changes)
    with pytest.raises(headrace.InputError, match=named):
        headrace.Engine(folder)


@pytest.mark.parametrize("name", ["config.json", "generation_config.json", "model.safetensors", "tokenizer.json"])
def test_a_truncated_file(folder, name):
    os.truncate(folder / name, (folder / name).stat().st_size // 2)
    with pytest.raises(headrace.InputError, match=name.removesuffix(".json")) as refusal:
        headrace.Engine(folder)
    assert "\n" not in str(refusal.value)


@pytest.mark.parametrize(
    ("name", "remedy"),
    [("config.json", "save_pretrained"), ("model.safetensors", "dummy"), ("tokenizer.json", "--skip-tokenizer-init")],
)
def test_a_missing_file(folder, name, remedy):
    (folder / name).unlink()
    with pytest.raises(headrace.InputError, match=remedy):
        headrace.Engine(folder)


@pytest.mark.parametrize(
    ("flags", "named"),
    [
        ({"model_path": "/no/such/folder"}, "no folder /no/such/folder"),
        ({"context_lenght": 5}, "Did you mean context_length"),
        ({"threads": 0}, "--threads cannot be 0"),
        ({"dtype": "int8"}, "--dtype cannot be 'int8'"),
        ({"json_model_override_args": "{a: 1}"}, "--json-model-override-args is not valid JSON"),
        ({"context_length": 2048}, "model's 1024 positions"),
    ],
)
def test_a_bad_option(tiny, flags, named):
    with pytest.raises(headrace.InputError, match=named):
        headrace.Engine(**{"model_path": tiny} | flags)


def test_dummy_weights_download_none_and_a_second_start_needs_no_network(tmp_path):
    def generate(**environment):
        command = [
            *HEADRACE,
            "generate",
            "Hi",
            "--model",
            SMOL,
            "--load-format",
            "dummy",
            "--max-tokens",
            "4",
            "--seed",
            "0",
        ]
        return subprocess.run(
            command, env=os.environ | {"HF_HUB_CACHE": str(tmp_path)} | environment, capture_output=True, text=True
        )

    offline = generate(HF_HUB_OFFLINE="1")
    assert (offline.returncode, offline.stderr.count("\n")) == (2, 1)
    first = generate()
    assert first.returncode == 0, first.stderr
    assert not list(tmp_path.rglob("*.safetensors"))
    assert generate(HF_HUB_OFFLINE="1").stdout == first.stdout


def test_a_dummy_value_does_not_depend_on_the_block_that_is_read():
    source, tensor = DummyTensors(BFLOAT16), Stored("w", (Axis("inner", 50), Axis("hidden", 40)))
    whole = source.read(tensor, np.s_[:, :])
    assert (source.read(tensor, np.s_[10:30, 8:16]) == whole[10:30, 8:16]).all()
    assert len(np.unique(whole.view(np.uint16), axis=0)) == 50


@pytest.mark.parametrize(
    ("membership", "files"),
    [
        (
            "0::/pod/box",
            {
                "pod/cpu.max": "150000 100000",
                "pod/box/cpu.max": "max 100000",
                "pod/memory.max": "1000",
                "pod/memory.stat": "anon 300\nfile 600",
            },
        ),
        (
            "4:memory:/box\n3:cpu,cpuacct:/box",
            {"cpu,cpuacct/cpu.cfs_quota_us": "100000", "cpu,cpuacct/cpu.cfs_period_us": "100000"}
            | {"memory/memory.limit_in_bytes": "1000", "memory/memory.stat": "total_rss 300\ntotal_cache 600"},
        ),
    ],
)
def test_cgroup_limits_count(tmp_path, monkeypatch, membership, files):
    for name, content in (files | {"membership": membership}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(content)
    monkeypatch.setattr(host, "_CGROUP_ROOT", tmp_path)
    monkeypatch.setattr(host, "_MEMBERSHIP", tmp_path / "membership")
    assert (host.usable_cores(), host.total_memory_bytes(), host.available_memory_bytes()) == (1, 1000, 700)
