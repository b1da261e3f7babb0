"""Turns traces into findings. Nothing here starts a process or imports torch."""
