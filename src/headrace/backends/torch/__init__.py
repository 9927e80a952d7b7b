"""The torch back end: plain PyTorch on any device, and Triton kernels under CUDA graphs on NVIDIA GPUs."""
