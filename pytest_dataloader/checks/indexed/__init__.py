"""Silent faults of map-style datasets. Repeats and gaps in the indices are the sampler's choice."""
