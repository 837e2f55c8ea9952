"""Counts what a full-size training step would launch on a GPU."""
