"""What Windows has in place of process groups, signals and appending. Only Windows imports it."""
