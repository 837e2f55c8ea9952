"""The tools that build the manual, and run its guides."""
