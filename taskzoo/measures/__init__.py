"""The numbers that scientists report, in plain NumPy: usable without a model."""
