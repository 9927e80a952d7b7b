import jax
import pytest

from headrace.plan.trials import StepCosts, Trials
from tests.accelerator import ON_GPU
from tests.support.checkpoints import save_model
from tests.support.cores import real_driver
from tests.support.families import CASES
from tests.support.workloads import requests

pytest.register_assert_rewrite("tests.accelerator.checks")
jax.config.update("jax_num_cpu_devices", 32)  # a process can set it only once


@pytest.fixture(scope="package", autouse=True)
def a_gpu_if_one_was_asked_for(request):
    assert request.config.getoption("--gpu") == ON_GPU, "--gpu was given, but PyTorch sees none"


@pytest.fixture(scope="package")
def on_the_cpu_back_end(tmp_path_factory):
    family, config = CASES["gemma3"]
    folder = save_model(tmp_path_factory.mktemp("model"), family, **config)
    with real_driver(folder, backend="cpu") as driver:
        return folder, driver.run(*requests())


@pytest.fixture(autouse=True)
def no_timing_of_interpreters(monkeypatch):
    if not ON_GPU:
        monkeypatch.setattr(Trials, "costs", lambda *_: StepCosts([1, 64], [1.0, 1.1], 0.0, 0.0))
