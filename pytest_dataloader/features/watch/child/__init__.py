"""Runs in each process of the watched command that loads."""
