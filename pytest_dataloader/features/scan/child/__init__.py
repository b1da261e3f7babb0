"""Reads the samples. Runs in the trainer and in its readers."""
