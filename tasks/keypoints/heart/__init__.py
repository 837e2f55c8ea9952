"""Volumes, beats and ejection fractions of the chambers in `task.chambers`."""
