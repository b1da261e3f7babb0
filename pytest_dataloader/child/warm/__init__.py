"""Warm spawn: a template process that has torch imported, and the workers that it forks."""
