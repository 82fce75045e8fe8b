"""Weights in fewer bits: rounding, and the stored codes."""
