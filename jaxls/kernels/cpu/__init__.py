"""Kernels for (H, W, N, C) feature maps on a CPU."""
