"""The training step. `stepper.py` has all of it in order, and the other files have its parts."""
