"""Kernels that only a CPU runs, one to a file.

Each has one entry point, and a function `applies` that says when the kernel is quicker than torch's ordinary
call. `python -m benchmarks.kernels` measures what each gains in a training step.
"""
