"""Follows the loaders of a program that we did not write, for `script` and for `watch`."""
