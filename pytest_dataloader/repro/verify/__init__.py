"""Runs a written script as its reader would, and learns what it needs. In the controller."""
