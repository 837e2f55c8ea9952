"""Pictures of flow."""

import numpy as np
import torch
from PIL import Image, ImageDraw
from torch import Tensor
from torchvision.utils import flow_to_image

from taskzoo.core.pictures import fit, font, panels
from taskzoo.datamodules.flow.batch import FlowBatch

#: A picture with a shorter side than this has no room for a key.
LEAST_SIDE = 64
LEAST_WHEEL = 20
LEAST_TEXT = 9


def flow_colours(flows: Tensor, valid: Tensor | None = None) -> Tensor:
    """Colour 2 x H x W flows, or a stack of them on one scale, by Middlebury's wheel. Unknown is black."""
    flows = flows.detach().float().cpu()
    known = flows.isfinite().all(-3, keepdim=True) & (True if valid is None else valid.cpu().unsqueeze(-3))
    colours: Tensor = flow_to_image(torch.where(known, flows, 0))
    return colours * known / 255


def longest(flows: Tensor) -> float:
    """Return the length in pixels that `flow_colours` gives full saturation."""
    return float(torch.hypot(*flows.unbind(-3)).nan_to_num(0, 0).max())


def with_key(picture: Tensor, length: float) -> Tensor:
    """Draw the colour wheel into the lower right corner, above the `length` in pixels that its rim stands for."""
    side = min(picture.shape[1:])
    if side < LEAST_SIDE:
        return picture
    diameter = max(LEAST_WHEEL, side // 8)
    text_height = max(LEAST_TEXT, diameter // 4)
    letters = font(text_height)
    label = f"{length:.0f} px" if length >= 10 else f"{length:.2g} px"
    width = min(side, max(diameter, round(letters.getlength(label))) + 4)
    card = Image.new("L", (width, diameter + text_height + 7), 255)
    ImageDraw.Draw(card).text((width / 2, diameter + 3), label, fill=0, font=letters, anchor="ma")
    key = (torch.from_numpy(np.array(card)) / 255).repeat(3, 1, 1)
    key[:, 2 : 2 + diameter].narrow(2, (width - diameter) // 2, diameter).copy_(_wheel(diameter))
    keyed = picture.clone()
    keyed[:, -card.height :, -width:] = key
    return keyed


def draw_sample(sample: FlowBatch) -> Tensor:
    """Show one sample's frames, and its true flow if it has any."""
    shown = {"first": sample.first, "second": sample.second}
    if sample.valid.any():
        shown["flow"] = with_key(fit(flow_colours(sample.flow, sample.valid)), longest(sample.flow))
    return panels(shown)


def _wheel(diameter: int) -> Tensor:
    """Return the colours of all flows up to length 1, each where it points, on white."""
    steps = torch.linspace(-1, 1, diameter)
    flows = torch.stack(torch.meshgrid(steps, steps, indexing="xy"))
    return flow_colours(flows * (torch.hypot(*flows) <= 1))
