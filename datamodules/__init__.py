"""One DataModule per workload, with its batch type and file readers."""
