"""Triton kernels. The same source runs on Ampere and later, and under TRITON_INTERPRET=1 on a CPU.

Tensors are contiguous, sums are in float32, and whatever varies from step to step is read from memory or left
unspecialised, so nothing compiles after the warm-up.
"""
