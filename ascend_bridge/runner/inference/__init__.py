"""Generating and scoring on one chip, with the model that the runner trains."""
