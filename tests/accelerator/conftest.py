import pytest

from tests.accelerator import ON_GPU


@pytest.fixture(scope="package", autouse=True)
def a_gpu_if_one_was_asked_for(request):
    assert request.config.getoption("--gpu") == ON_GPU, "--gpu was given, but PyTorch sees none"
