"""Reduces a fault, writes it as a script that needs only torch, and verifies that script."""
