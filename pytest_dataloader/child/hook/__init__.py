"""The start-up hook, by which the processes that a script or a command starts join its run."""
