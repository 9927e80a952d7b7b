"""Pieces that several kernels use."""

import triton
import triton.language as tl


@triton.jit
def await_inputs(OVERLAP: tl.constexpr) -> None:
    """Called before a block touches anything but weights and the staged step. The next kernel may then start."""
    if OVERLAP:
        tl.extra.cuda.gdc_wait()
        tl.extra.cuda.gdc_launch_dependents()


@triton.jit
def activate(x: tl.tensor, GELU: tl.constexpr) -> tl.tensor:
    # (1 + tanh(u)) / 2 is sigmoid(2u), so the tanh form of GELU differs from SiLU only in the argument.
    if GELU:
        return x * tl.sigmoid(1.5957691216 * x * (1 + 0.044715 * x * x))
    return x * tl.sigmoid(x)


@triton.jit
def widen(x: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """FP8 comes as bytes on a card without it. One more bit of exponent makes it a float16, 256 times too small."""
    if x.dtype == tl.uint8:
        bits = x.to(tl.uint16)
        x = ((bits & 0x7F) << 7 | (bits & 0x80) << 8).to(tl.uint16).to(tl.float16, bitcast=True) * 256
    return x.to(dtype)


@triton.jit
def narrow(x: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """The way back, which saturates. Wider types are left to the store."""
    if dtype == tl.uint8:
        bits = (tl.minimum(tl.abs(x.to(tl.float32)), 448.0) / 256).to(tl.float16).to(tl.uint16, bitcast=True)
        x = ((bits + 0x3F + (bits >> 7 & 1)) >> 7 | tl.where(x < 0, 0x80, 0)).to(tl.uint8)
    elif dtype == tl.float8e4nv:
        x = x.to(tl.float32).to(dtype)
    return x
