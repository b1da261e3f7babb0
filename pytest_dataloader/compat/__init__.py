"""The private names of torch and of CPython that this package relies on. Runs in any process."""
