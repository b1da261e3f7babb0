"""Measures what a loader needs, and writes the text to paste into a deployment."""
