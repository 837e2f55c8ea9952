"""Timings beside peers, and quality targets."""
