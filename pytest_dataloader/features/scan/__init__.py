"""`scan` and `merge`: read every sample once, and list the bad ones. Start at `run.scan`."""
