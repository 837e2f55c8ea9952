"""One module per task, each defining CASE."""
