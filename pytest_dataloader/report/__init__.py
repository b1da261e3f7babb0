"""Shows and stores results. Every report is made from runs in their JSON form."""
