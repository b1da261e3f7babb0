"""What the commands share: their options, their targets and their output."""
