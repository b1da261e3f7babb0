"""The data that a script needs: where it is, and how it gets to the reader. In the controller."""
