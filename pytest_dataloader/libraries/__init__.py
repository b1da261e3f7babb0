"""One file for each library that we know. Each is a plugin, and none imports its library."""
