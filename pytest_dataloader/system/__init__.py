"""All that differs between operating systems. Runs in any process."""
