"""Kernels for CPUs, compiled by Numba and called from inside XLA's program."""
