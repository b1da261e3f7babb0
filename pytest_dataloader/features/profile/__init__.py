"""`profile`: where a loader's time goes, and how many workers are worth having."""
