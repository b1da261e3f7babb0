"""What watches loading, in the trainer and in each worker."""
