"""The warm template: has torch imported, and forks a worker whenever a trainer asks."""
