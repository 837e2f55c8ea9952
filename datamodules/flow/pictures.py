"""Pictures of flow."""

import torch
from torch import Tensor
from torchvision.utils import flow_to_image


def flow_colours(flows: Tensor, valid: Tensor | None = None) -> Tensor:
    """Colour 2 x H x W flows, or a stack of them on one scale, by Middlebury's wheel. Unknown is black."""
    flows = flows.detach().float().cpu()
    known = flows.isfinite().all(-3, keepdim=True) & (True if valid is None else valid.cpu().unsqueeze(-3))
    colours: Tensor = flow_to_image(torch.where(known, flows, 0))
    return colours * known / 255
