"""Silent faults of iterable datasets, where each worker must find its own share."""
