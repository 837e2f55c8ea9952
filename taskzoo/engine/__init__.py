"""Turns a config into a run. Names no task."""
