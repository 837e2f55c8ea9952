"""What a task is optimised with. Classes that configs and the docs name are in `core/` itself."""
