"""Triton kernels for GPUs. They are off until a model's `use_kernels` switches them on."""
