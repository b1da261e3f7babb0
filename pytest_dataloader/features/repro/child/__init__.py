"""Takes the user's loader apart and writes it as source. Runs in a trainer."""
