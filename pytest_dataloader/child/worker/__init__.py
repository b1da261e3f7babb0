"""A worker: torch's own process, with a little of ours around its loop."""
