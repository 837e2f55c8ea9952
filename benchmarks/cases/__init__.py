"""One module for each task, and `<task>_<model>` for its further models. Each defines `make_case`."""
