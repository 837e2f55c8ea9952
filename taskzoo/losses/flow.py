"""Supervised flow losses. Flows are N x 2 x H x W, and `valid` is N x H x W.

Masked pixels add nothing to a distance but still count in its mean's divisor, as in RAFT's own loss.
"""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.nn import functional

#: Reduces errors and their pixels' weights (N x 1 x H x W) to a mean over samples.
Distance = Callable[[Tensor, Tensor], Tensor]

SCALE_WEIGHTS = (0.32, 0.16, 0.08, 0.04, 0.02)


def l1(error: Tensor, weight: Tensor) -> Tensor:
    """Mean absolute error of the components."""
    return (weight * error.abs()).mean()


def l2(error: Tensor, weight: Tensor) -> Tensor:
    """Mean end-point error."""
    # Unlike a square root, the norm has a finite gradient at zero.
    lengths: Tensor = torch.linalg.vector_norm(error, dim=1, keepdim=True)
    return (weight * lengths).mean()


def charbonnier(error: Tensor, weight: Tensor) -> Tensor:
    """`l1`, rounded off below 0.001 px."""
    return (weight * (error.square() + 1e-6).sqrt()).mean()


def rmsvd(error: Tensor, weight: Tensor) -> Tensor:
    """Each sample's root mean square vector difference."""
    lengths: Tensor = torch.linalg.vector_norm(weight.sqrt() * error, dim=(1, 2, 3))
    return lengths.mean() / math.sqrt(error.shape[2] * error.shape[3])


DISTANCES: dict[str, Distance] = {"l1": l1, "l2": l2, "charbonnier": charbonnier, "rmsvd": rmsvd}


def sequence_loss(
    flows: Sequence[Tensor],
    truth: Tensor,
    valid: Tensor,
    distance: Distance = l1,
    gamma: float = 0.8,
    max_flow: float | None = 400.0,
) -> Tensor:
    """Equation 7 of RAFT: each iteration weighs `gamma` times the next. Flow from `max_flow` up is masked."""
    truth, weight = mask_truth(truth, valid, max_flow)
    return decayed_sum([distance(flow - truth, weight) for flow in flows], gamma)


def mixture_loss(
    flows: Sequence[Tensor],
    mixtures: Sequence[Tensor],
    truth: Tensor,
    valid: Tensor,
    gamma: float = 0.85,
    max_flow: float | None = 400.0,
) -> Tensor:
    """SEA-RAFT's loss: the negative log-likelihood of each component's error, as a mean over known pixels.

    `mixtures` are as in `FlowOutput`.
    """
    truth, weight = mask_truth(truth, valid, max_flow)
    components = (2 * weight.sum()).clamp(min=1)
    terms = []
    for flow, mixture in zip(flows, mixtures, strict=True):
        odds, log_scale = mixture.split(1, 1)
        error = (flow - truth).abs()
        wide = functional.logsigmoid(odds) - log_scale - error * torch.exp(-log_scale)
        narrow = functional.logsigmoid(-odds) - error
        terms.append((weight * (math.log(2) - torch.logaddexp(wide, narrow))).sum() / components)
    return decayed_sum(terms, gamma)


def decayed_sum(terms: Sequence[Tensor], gamma: float) -> Tensor:
    """Add up one term for each stage, of which each weighs `gamma` times the next."""
    return torch.stack([gamma**age * term for age, term in enumerate(reversed(terms))]).sum()


def multiscale_loss(
    flows: Sequence[Tensor], truth: Tensor, valid: Tensor, distance: Distance = l1, stride: int = 4
) -> Tensor:
    """FlowNet's loss on five outputs, finest first, which is `stride` times smaller than the padded truth.

    Each target is shrunk from the one before, with its values left in full-size pixels. It averages known
    pixels only and weighs as much as their share, so sparse truth reaches every scale.
    """
    rows, columns = (stride * side for side in flows[0].shape[2:])
    margins = (0, columns - truth.shape[3], 0, rows - truth.shape[2])
    level = functional.pad(torch.cat(mask_truth(truth, valid), 1), margins)
    terms = []
    for flow, scale_weight in zip(flows, SCALE_WEIGHTS, strict=True):
        level = functional.interpolate(level, flow.shape[2:], mode="bilinear")
        weighted, weight = level.split([2, 1], 1)
        terms.append(scale_weight * distance(flow - weighted / weight.clamp(min=1e-12), weight))
    return torch.stack(terms).sum()


def mask_truth(truth: Tensor, valid: Tensor, max_flow: float | None = None) -> tuple[Tensor, Tensor]:
    """Return the truth with zeros where it does not count, and weights of 0 or 1."""
    length = torch.hypot(truth[:, :1], truth[:, 1:])
    counts = valid[:, None] & (length < (max_flow or math.inf))  # NaN fails the comparison too
    return truth.where(counts, 0), counts.float()
