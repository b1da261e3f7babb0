"""The trainer: the process that plays the training script."""
