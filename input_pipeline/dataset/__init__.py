"""Prepared data sets, and the rows of each training step."""
