"""Runs one cell and diagnoses it, with the extra runs that this takes. Runs in the controller.

Start at `cell.examine`. It makes each run through `supervisor.supervise`, and asks `checks` what
the trace shows.
"""
