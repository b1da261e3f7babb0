"""What a reproducer does to show each kind of fault."""
