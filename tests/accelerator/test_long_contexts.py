"""Double Sparsity on the other back ends. The kernels' own tests have shared prefixes."""

import pytest

from tests.accelerator import ON_GPU
from tests.accelerator.test_drafts import BACK_ENDS, SMALL, one_size_of_step  # noqa: F401
from tests.support.sparsity import assert_is_sparse_as_specified


@pytest.mark.parametrize(
    ("back_end", "case"),
    [
        ("gloo", "gemma3"),
        ("triton", "llama"),
        ("mesh", "gemma3"),
        ("pallas", "llama"),
        *[("triton", "gemma3")] * ON_GPU,
    ],
)
def test_replies_attend_to_the_specified_tokens(back_end, case, tmp_path):
    is_slow = back_end in ("triton", "pallas") and not ON_GPU
    sizes = {"new_tokens": 5, "chunked_prefill_size": 250} if is_slow else {}
    assert_is_sparse_as_specified(case, tmp_path, **BACK_ENDS[back_end] | SMALL | sizes)
