"""Checkpoint files on disk, and what `weights=` names."""
