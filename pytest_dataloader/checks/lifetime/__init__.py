"""What lives too long: workers that do not leave, and processes or threads that pile up."""
