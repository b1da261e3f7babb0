"""The trainer's side of the `profile` command. `profiler.py` leads the others."""
