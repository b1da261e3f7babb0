"""Reads the user's objects, in any process. Only `sources` and `several` call the user's code."""
