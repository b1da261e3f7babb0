"""The checks across the ranks of a script, which cannot be run again as a group of one."""
