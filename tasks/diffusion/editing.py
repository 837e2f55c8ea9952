"""Image to image and inpainting, which need no training."""

import torch
from torch import Tensor
from torch.nn import functional

from taskzoo.errors import UserError
from taskzoo.tasks.diffusion.sampling import Denoise, Sampler

USUAL_STRENGTH = 0.6


class Editing:
    """How `predict` changes the images that it is given. The task documents the arguments."""

    def __init__(self, strength: float | None, is_masked: bool, repaints: int) -> None:
        self.is_masked = is_masked
        self.is_asked_for = strength is not None or is_masked
        self.strength = strength or (1.0 if is_masked else USUAL_STRENGTH)
        self.repaints = repaints if is_masked else 1

    def check_unused(self) -> None:
        if self.is_asked_for:
            raise UserError(
                "task.strength and task.mask_file change given images. Add input=FILE or input=DIR."
            )

    def set_up(
        self, sampler: Sampler, denoise: Denoise, original: Tensor, hole: Tensor
    ) -> tuple[Sampler, Denoise, Tensor]:
        """Return the sampler, the denoiser and the start that repaint `original` where `hole` is true.

        `hole` may be larger than `original`, if that is a latent. Any place that it touches is repainted.
        """
        hole = functional.max_pool2d(hole.float(), hole.shape[3] // original.shape[3]).bool()

        def keeping_the_rest(noisy: Tensor, position: float) -> Tensor:
            # With this estimate, each step leaves the known region as the original at the new level.
            return torch.where(hole, denoise(noisy, position), original)

        start = original.masked_fill(hole, 0) if self.strength == 1 else original
        return sampler.for_editing(self.strength, self.repaints), keeping_the_rest, start
