"""The trainer's part in making a reproducer: it alone has the user's objects to read."""
