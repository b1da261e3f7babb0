"""Reads the user's objects, in any process. Only `unpacking` calls the user's code."""
