"""Faults that end a run: exceptions, crashes, hangs, and what cannot be pickled."""
