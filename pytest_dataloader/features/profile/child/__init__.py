"""Times the loader. Runs in a trainer that has no taps."""
