"""`headrace train-draft`, on a tiny model."""

import json
import re
import subprocess

import pytest
import torch
from safetensors.torch import load_file

from headrace.errors import InputError
from headrace.frontend.sources import fetch_sources
from headrace.options import Options
from headrace.training import course
from headrace.training.run import run
from headrace.workshop.options import Training
from tests.support.checkpoints import load_reference, save_tokenizer
from tests.support.eagle import PlainEagle, assert_drafts_plainly, save_target
from tests.support.servers import HEADRACE


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    return save_tokenizer(save_target(tmp_path_factory.mktemp("target")))


def test_a_head_from_the_models_own_prompts_is_in_the_published_layout(target, tmp_path):
    sizes = "--prompts", "20", "--answer-tokens", "30", "--epochs", "2"
    done = subprocess.run(
        [*HEADRACE, "train-draft", target, "--output", tmp_path, *sizes], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    cold, cached = map(float, re.search(r"yields (\S+) tokens a step, and (\S+) after", done.stdout).groups())
    assert cached == cold >= 1
    assert_drafts_plainly(target, tmp_path, runs=1)


def test_training_sees_what_drafting_will(target, tmp_path):
    """Each unrolled step, against the plain implementation on the same guesses."""
    model, tokens = fetch_sources(Options(str(target))).model, torch.arange(30, 50)[None]
    reference = load_reference(target).requires_grad_(False)
    states = reference(tokens, output_hidden_states=True).hidden_states
    features = torch.cat([states[2], states[3], states[3]], dim=-1)
    head = course.Head(model.config, features, reference.lm_head.weight[::2])
    course._publish(head, model, [2, 3, 3], torch.arange(0, 700, 2), tmp_path)
    plain, known = PlainEagle(tmp_path, target), list(range(30, 42))
    for step, unrolled in enumerate(head.unroll(features, reference.model.embed_tokens(tokens), 3)):
        wanted = plain.logprobs(plain.features(known), known, list(range(42, 42 + step)))[::2]
        assert head.lm_head(unrolled[0, 10]).log_softmax(-1).detach().numpy() == pytest.approx(wanted, abs=0.04)


def test_a_run_that_is_cut_short_goes_on_to_the_same_head(target, tmp_path, monkeypatch):
    lines = [json.dumps({"prompt": f"word {i}"}) for i in range(12)]
    (data := tmp_path / "prompts.jsonl").write_text("\ufeff" + "\r\n\r\n".join(lines))
    descend, turns = course._descend, []

    def train(folder, epochs=6):
        run(
            Options(str(target)),
            Training(output=str(tmp_path / folder), data=str(data), answer_tokens=8, epochs=epochs),
        )
        return load_file(tmp_path / folder / "model.safetensors")

    def interrupted(*arguments):
        turns.append(1)
        if len(turns) == 4:
            raise KeyboardInterrupt
        descend(*arguments)

    wanted = train("whole")
    monkeypatch.setattr(course, "_SAVING_SECONDS", 0)
    monkeypatch.setattr(course, "_descend", interrupted)
    with pytest.raises(KeyboardInterrupt):
        train("resumed")
    torch.testing.assert_close(train("resumed"), wanted, rtol=0, atol=0)
    assert len(turns) == 7
    with pytest.raises(InputError, match="another --epochs"):
        train("resumed", epochs=7)
    with pytest.raises(InputError, match="is not empty"):
        train(".")
