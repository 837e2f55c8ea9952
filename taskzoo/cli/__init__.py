"""One `main` per command."""
