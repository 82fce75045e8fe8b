"""Paths, atomic output and the error type: what every package may use."""
