"""Compares SwinIR on its own kernels with the plain network in float64, for the tests and `make gpu-report`."""

import copy
from typing import Any

import torch
from torch import Tensor

from taskzoo.core.kernels import inference_kernels
from taskzoo.models.swinir import SwinIR

#: The largest relative error of the output or of any gradient.
TOLERANCES = {torch.float32: 1e-5, torch.float16: 5e-3, torch.bfloat16: 4e-2}
NETWORKS: dict[str, dict[str, Any]] = {"fused blocks": {}, "the attention kernel": {"width": 180}}


def network(**arguments: Any) -> SwinIR:
    """Return a short SwinIR with no weight at 0 or 1 and no skipped branch, which would hide mistakes."""
    torch.manual_seed(0)
    defaults: dict[str, Any] = {"depths": [2], "drop_path": 0}
    model = SwinIR(**defaults | arguments)
    for parameter in model.parameters():
        parameter.data += 0.05 * torch.randn_like(parameter)
    return model


def results(model: SwinIR, shape: tuple[int, ...], dtype: torch.dtype = torch.float32) -> dict[str, Tensor]:
    """Return the output for a seeded image, and the gradients of that image and of all trained parameters."""
    like = next(model.parameters())
    torch.manual_seed(1)
    image = torch.rand(shape).to(like).requires_grad_()
    leaves = {"image": image} | {name: each for name, each in model.named_parameters() if each.requires_grad}
    with inference_kernels():
        with torch.autocast(like.device.type, dtype, enabled=dtype != torch.float32):
            output = model(image)
        gradients = torch.autograd.grad(output, list(leaves.values()), torch.randn(output.shape).to(output))
    return {"output": output.detach()} | dict(zip(leaves, gradients, strict=True))


def largest_error(model: SwinIR, shape: tuple[int, ...], dtype: torch.dtype = torch.float32) -> float:
    """Return the worst of the `results` with kernels on, as the norm of its error over its own norm."""
    plain = copy.deepcopy(model).double()
    plain.survival = model.survival  # a GPU draws other numbers in float64
    plain.use_kernels(False)
    if not model.use_kernels(True):
        raise ValueError("This network has no kernels to compare.")
    found, exact = results(model, shape, dtype), results(plain, shape)
    # A branch that every sample skips has gradients of 0.
    errors = [(found[name] - each).norm() / each.norm().clamp(min=1e-12) for name, each in exact.items()]
    return float(torch.stack(errors).max())


def check(dtype: torch.dtype, device: str = "cuda") -> tuple[bool, str]:
    """Return whether both kinds of kernel agree with the plain network, and a line with their errors."""
    errors = {
        name: largest_error(network(**arguments, drop_path=0.3).to(device), (3, 3, 13, 22), dtype)
        for name, arguments in NETWORKS.items()
    }
    finding = " and ".join(f"{error:.1e} by {name}" for name, error in errors.items())
    agrees = all(error < TOLERANCES[dtype] for error in errors.values())
    return agrees, f"error in {str(dtype).removeprefix('torch.')}: {finding}"
