"""Fine-tuning and prompt tuning use the training loop. This package makes their rows and their report."""
