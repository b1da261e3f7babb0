"""Starts a run's processes. Runs in the controller, and alone there may import `child`."""
