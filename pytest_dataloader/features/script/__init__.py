"""`script`: checks an unchanged training script, and keeps it from changing the user's files."""
