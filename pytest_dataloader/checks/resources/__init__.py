"""Limits that a run exceeds: shared memory, memory and open files."""
