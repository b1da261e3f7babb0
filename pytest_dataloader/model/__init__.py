"""Plain data, shared by every process. Imports nothing else of ours, and never torch."""
