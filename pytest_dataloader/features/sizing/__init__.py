"""`size`: how much /dev/shm a loader needs, and what fits. Start at `run.size_all`."""
