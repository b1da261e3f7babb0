"""What kind of thing a source is, the loaders in it, and where each was built."""
