"""Draft models on the other back ends, and over several ranks."""

import pytest

from headrace.backends.xla import rig
from headrace.drafts.opening import open_drafter
from tests.accelerator import DEVICE, ON_GPU, TORCH
from tests.support.cores import Driver, real_driver
from tests.support.eagle import assert_drafts_plainly, save_eagle, save_target
from tests.support.workloads import requests

SMALL = {"max_total_tokens": 2048, "max_running_requests": 4, "chunked_prefill_size": 24}
BACK_ENDS = {
    "torch": TORCH | {"kernels": "plain"},
    "triton": TORCH | {"kernels": "triton"},
    "gloo": TORCH | {"device": "cpu", "tp_size": 2},
    "xla": {"backend": "xla", "device": DEVICE.type},
    "mesh": {"backend": "xla", "device": "cpu", "tp_size": 2},
    "pallas": {"backend": "xla", "device": "cpu", "kernels": "pallas"},
}


@pytest.fixture(autouse=True)
def one_size_of_step(monkeypatch):
    monkeypatch.setattr(rig, "token_sizes", lambda most, *_: [most + -most % 32])


@pytest.mark.parametrize(
    ("back_end", "version"),
    [("torch", 1), ("triton", 3), ("gloo", 3), ("xla", 1), ("mesh", 3), ("pallas", 3), *[("triton", 1)] * ON_GPU],
)
def test_eagle_heads_give_the_logits_of_a_plain_implementation(back_end, version, tmp_path):
    is_slow = back_end in ("triton", "pallas") and not ON_GPU
    target = save_target(tmp_path / "target", layers=2)
    head = save_eagle(tmp_path / "head", version, eagle_config={"eagle_aux_hidden_state_layer_ids": [-1, 0, 0]})
    sizes = {"new_tokens": 5, "runs": 1} if is_slow else {}
    assert_drafts_plainly(target, head, **BACK_ENDS[back_end] | SMALL | sizes)


@pytest.mark.parametrize("back_end", ["gloo", "xla"])
def test_a_model_that_drafts_for_itself_is_always_right_and_changes_nothing(on_the_cpu_back_end, back_end):
    folder, wanted = on_the_cpu_back_end
    flags = {"speculative_algorithm": "STANDALONE", "speculative_draft_model_path": str(folder)}
    with real_driver(folder, **flags | BACK_ENDS[back_end] | SMALL) as usual:
        driver = Driver(usual.backend, usual.capacity, open_drafter(usual.opened, only_the_model=True, is_free=True))
        results = [driver.run(spec)[0] for spec in requests()[:3]]
    assert [result.tokens for result in results] == [result.tokens for result in wanted[:3]]
    assert results[0].origins.count("d") > 0.6 * len(results[0].tokens)
