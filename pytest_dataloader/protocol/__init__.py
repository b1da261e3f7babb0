"""What crosses a process boundary: the plan goes out, and events come back."""
