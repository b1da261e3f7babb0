"""Runs in the processes that read samples for a scan."""
