"""One folder for each feature. The rest of the package reaches these only through the hooks.

A feature's `child` folder runs in the processes of a run, and all else in the controller.
"""
