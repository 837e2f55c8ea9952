"""Kernels that only a GPU runs. Each is opt-in until a real GPU has shown it to be right and faster."""
