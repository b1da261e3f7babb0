"""A full /dev/shm: `check` finds that it is full, and `causes` finds why."""
