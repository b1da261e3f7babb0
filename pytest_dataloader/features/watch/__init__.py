"""`watch`: runs any command as it is, and diagnoses its loaders when they fail."""
