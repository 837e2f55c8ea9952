"""What each command does, from checked settings to its outputs; and the Python API."""
