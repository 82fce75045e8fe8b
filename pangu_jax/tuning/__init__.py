"""Tuning is the training loop with other rows and a choice of weights. These are the rows, and the report."""
