"""Fused Triton kernels for NVIDIA GPUs. Every module but `selection` imports Triton."""
