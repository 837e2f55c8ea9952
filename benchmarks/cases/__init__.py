"""One module for each task. Each defines `make_case`."""
