"""The trainer's side of a scan: what there is to read, and the readers that read it."""
