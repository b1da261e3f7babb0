"""The controller's side of the `profile` command: it asks for the runs, and reads their times."""
