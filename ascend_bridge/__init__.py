"""Weights, plans and a runner for MindSpore on Ascend. It takes plain plans and NumPy arrays."""
