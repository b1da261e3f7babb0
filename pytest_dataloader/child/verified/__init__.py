"""Runs in a reproducer, and in its workers, while it is verified."""
