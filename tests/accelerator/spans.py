"""Steps, shapes of attention and draws for the kernels' tests."""

import random

import numpy as np
from hypothesis import strategies as st

from headrace.engine.batch import pack
from headrace.engine.messages import Submit
from headrace.engine.request import Request, Rows
from headrace.models.ops import Attention
from headrace.models.rope import read_rope
from tests.support.cores import as_trees, random_tree


def attention_spec(query_heads=4, kv_heads=2, head_dim=32, window=None, cap=None, temperature_length=None):
    rope = read_rope({"rope_theta": 1e4}, head_dim, 1024)
    return Attention(query_heads, kv_heads, head_dim, head_dim**-0.5, rope, window, 1e-6, cap, temperature_length)


def scattered_step(spans, seed, capacity, shared=0):
    """Spans of (cached, known, guesses), on pages in no order, with up to so many entries in common."""
    generator, state = random.Random(seed), Rows(len(spans), capacity.context_length, capacity.page_size)
    pages = generator.sample(range(capacity.pages), capacity.pages)
    for row, (cached, known, _) in enumerate(spans):
        state.seat(
            Request(Submit(row, [0] * (cached + known), 1)), pages[row :: len(spans)][: state.pages.shape[1]], cached
        )
        common = min(shared, cached) // capacity.page_size
        state.pages[row, :common] = pages[:: len(spans)][:common]
    trees = {
        span: random_tree(generator, 1, guesses, [0] * 63) for span, (_, _, guesses) in enumerate(spans) if guesses
    }
    step = pack(
        state, np.arange(len(spans)), np.array([known for _, known, _ in spans], np.int32), as_trees(trees)
    ).step
    written = [state.slots(row, np.arange(cached)) for row, (cached, _, _) in enumerate(spans)]
    return step, np.concatenate(written)


SHAPES = {
    "grouped": {},
    "ungrouped-odd-width": {"query_heads": 2, "head_dim": 10},
    "seven-to-one-capped": {"query_heads": 7, "kv_heads": 1, "head_dim": 80, "cap": 1.5, "temperature_length": 50},
    "wide-window": {"kv_heads": 1, "head_dim": 128, "window": 200},
    "narrow-window": {"query_heads": 20, "kv_heads": 1, "head_dim": 16, "window": 5},
}
spans = st.tuples(
    st.sampled_from([0, 1, 15, 16, 63, 64, 127, 300, 700]),
    st.sampled_from([1, 1, 1, 2, 9, 45]),
    st.sampled_from([0, 0, 3, 63]),
)
SHARERS = [(700, 1, 0), (520, 1, 20), (513, 2, 0), *[(300, 1, 0)] * 2, (10, 1, 0), *[(256 + i, 1, 0) for i in range(9)]]
draws = st.tuples(
    st.integers(0, 2**64 - 1),
    st.sampled_from([0.0, 0.01, 0.7, 1.0, 3.0]),
    st.sampled_from([1.0, 0.99, 0.6, 0.01]),
    st.sampled_from([0.0, 0.0, 0.05, 1.0]),
    st.sampled_from([0, 0, 2, 40, 600]),
).map(lambda fields: (*fields, -1, -1, 0))
