"""Starts the script. Runs in its first trainer."""
