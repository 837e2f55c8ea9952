"""Fast paths, and the trials that prove them on the machine where they will run."""
