"""The checks across the ranks of a `world_size` group."""
