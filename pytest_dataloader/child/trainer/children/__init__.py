"""How a trainer starts, counts and watches the processes of its loaders."""
