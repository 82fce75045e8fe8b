"""From text to ids and back, and training a vocabulary."""
