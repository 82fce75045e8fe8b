"""Kernels for NVIDIA's Hopper GPUs (H100, H200), in Pallas's Mosaic GPU dialect."""
