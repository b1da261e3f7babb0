"""A copy of this folder's module goes on the path of a reproducer that is being verified."""
