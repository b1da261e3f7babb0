"""Saves and loads the loader's state. Runs in the trainer."""
