"""What each way of running a model asks of its device, as data, so that planning needs no framework and no branch."""

from dataclasses import dataclass, replace

SPARSE_SCORE_BYTES = 256 << 20  # on an accelerator, for the scores of the tokens that are chosen for at once


@dataclass(frozen=True, kw_only=True)
class Runtime:
    page_size: int
    tile_tokens: int  # products are fastest on multiples of this
    width_multiple: int = 1  # matrices are padded to it
    # Memory
    is_shared: bool  # whether the device's memory is the host's, which all local ranks and other programs live in
    kv_share: float  # of what is left over, the part that the pool takes by default
    reserve_bytes: int  # code, graphs, libraries' workspaces and what an allocator wastes
    activation_bytes: int | None  # None for as many as a weight
    logit_copies: int  # of a slice of logits, at the peak
    expanded_copies: int  # of the largest quantised matrix as floats, at the peak
    repeats_sparse_keys: bool = False  # whether Double Sparsity needs the keys in a second layout
    # Time, beyond the roofline
    sharers: int = 1  # simulated devices, which divide the rates of one
    integer_speed: float = 1.0  # of products on quantised weights, beside those on floats
    drafts_with_a_copy: bool = False  # whether 4-bit products are known to be as fast as their bytes allow
    attention_share: float  # of the products' FLOP/s
    step_seconds: float
    layer_seconds: float
    span_seconds: float


CPU = Runtime(
    page_size=32,
    tile_tokens=12,
    width_multiple=32,
    is_shared=True,
    kv_share=0.7,
    reserve_bytes=350 << 20,  # the interpreters and the tokenizer, which load beside the weights
    activation_bytes=4,
    logit_copies=1,
    expanded_copies=0,
    integer_speed=1.5,
    repeats_sparse_keys=True,
    drafts_with_a_copy=True,
    attention_share=0.7,
    step_seconds=100e-6,
    layer_seconds=15e-6,
    span_seconds=20e-6,
)
TRITON = Runtime(
    page_size=16,
    tile_tokens=128,
    is_shared=False,
    kv_share=1.0,
    reserve_bytes=1280 << 20,
    activation_bytes=None,
    logit_copies=2,
    expanded_copies=1,
    attention_share=0.6,
    step_seconds=200e-6,
    layer_seconds=10e-6,
    span_seconds=1e-6,
)
PLAIN_TORCH = replace(
    TRITON,
    tile_tokens=16,
    is_shared=True,
    kv_share=0.7,
    reserve_bytes=256 << 20,
    logit_copies=4,
    expanded_copies=6,
    layer_seconds=300e-6,
    span_seconds=3e-3,
)
XLA = replace(
    TRITON,
    page_size=128,
    activation_bytes=4,
    logit_copies=4,
    expanded_copies=3,
    attention_share=0.4,
    step_seconds=500e-6,
)
# XLA fills its whole pool at start, where the others take a host's memory only as they need it.
XLA_ON_CPU = replace(XLA, tile_tokens=16, is_shared=True, kv_share=0.1, layer_seconds=200e-6, span_seconds=100e-6)
