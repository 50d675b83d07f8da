"""Compiles kernels with NVRTC on first use, and launches them through the CUDA driver."""
