"""Runs one cell and diagnoses it, with the extra runs that this takes. In the test process."""
