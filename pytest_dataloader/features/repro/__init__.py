"""Reproducers: a fault as a short script that needs no plugin. Start at `make.reproduce`."""
