"""Reads the user's objects, in any process. Only `unpacking` and `several` call the user's code."""
