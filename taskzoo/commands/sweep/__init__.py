"""`train -m`: Hydra chooses the jobs, and each runs as a command of its own."""
