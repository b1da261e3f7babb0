"""Runs a loader in supervised processes and returns a trace.

    supervisor (the test process) -> warden -> trainer -> workers

Each file's first lines say which of these it runs in.
"""
