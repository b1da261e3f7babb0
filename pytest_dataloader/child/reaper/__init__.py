"""The reaper: a fork of the controller that starts the trainer, and cleans up after it."""
