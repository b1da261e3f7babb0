"""Runs a command as it is, and diagnoses its loaders' failures. All of it runs in the controller.

torch is imported only when there is something to diagnose, so that watching costs little.
"""
