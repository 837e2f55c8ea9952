"""Makes images with a trained network: from noise, or from images that it is given."""

from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor
from tqdm import tqdm

from taskzoo.core.seeds import derive_seed
from taskzoo.datamodules.diffusion.batch import EditRequest
from taskzoo.errors import UserError
from taskzoo.tasks.diffusion.editing import Editing
from taskzoo.tasks.diffusion.model_checks import Given
from taskzoo.tasks.diffusion.pictures import preview_pictures
from taskzoo.tasks.diffusion.process import Level
from taskzoo.tasks.diffusion.sampling import Denoise, Sampler, SeededNoise
from taskzoo.tasks.diffusion.spaces import Pixels

#: Previews use the fast sampler for at most this many steps, whichever one is configured.
PREVIEW_STEPS = 20


@dataclass(frozen=True)
class Pipeline:
    """A network, a sampler and a decoder. Images are in -1..1."""

    #: The network with guidance: from noisy images, their level and their condition to the level's target.
    guided: Callable[[Tensor, Level, Given], Tensor]
    sampler: Sampler
    editing: Editing
    space: Pixels
    device: torch.device
    shows_progress: bool

    def denoise(self, noisy: Tensor, position: float, given: Given | None = None) -> Tensor:
        """Estimate the clean images or latents at one position."""
        level = self.sampler.process.level(position)
        return level.clean_estimate(noisy, self.guided(noisy, level, given or {}))

    def generate(self, seeds: Sequence[int], given: Given) -> Tensor:
        """Return the image of each seed."""
        return self.run(seeds, self.sampler, partial(self.denoise, given=given)).clamp(-1, 1)

    def edit(self, batch: EditRequest, given: Given) -> Tensor:
        """Return the batch's images with their holes repainted."""
        denoise = partial(self.denoise, given=given)
        plan = self.editing.set_up(self.sampler, denoise, self.space.encode(batch.image), batch.hole)
        repainted = self.run(batch.seed.tolist(), *plan).clamp(-1, 1)
        # An autoencoder changes the known pixels too, so they are put back.
        return torch.where(batch.hole, repainted, self.space.as_decoded(batch.image))

    def run(
        self,
        seeds: Sequence[int],
        sampler: Sampler,
        denoise: Denoise,
        start: Tensor | None = None,
        size: Sequence[int] = (),
    ) -> Tensor:
        """Run `sampler` to its end, on noise of `size` or else the model's, and return the images unclipped."""
        channels, *own_size = self.space.shape
        noise = SeededNoise(seeds, (channels, *(size or own_size)), self.device)
        states = tqdm(
            sampler.trajectory(denoise, noise, start),
            desc=f"Sampling {len(seeds)} images",
            total=len(sampler.times),
            unit="step",
            leave=False,
            delay=2,
            disable=None if self.shows_progress else True,
        )
        images = self.space.decode(deque(states, maxlen=1)[0].clean)
        if not images.isfinite().all():
            raise UserError("The network gives NaN or infinity. Try precision=32, or an earlier checkpoint.")
        return images

    def preview(
        self, count: int, given: Given, turns: Sequence[str] = (), noun: str = ""
    ) -> dict[str, Tensor]:
        """Picture `count` samples from noise that never changes, and the steps of the first."""
        process = self.sampler.process
        seeds = [derive_seed("preview", number) for number in range(count)]
        noise = SeededNoise(seeds, self.space.shape, self.device)
        sampler = Sampler(process, steps=min(len(self.sampler.times), PREVIEW_STEPS), clip=self.sampler.clip)
        states = list(sampler.trajectory(partial(self.denoise, given=given), noise))
        return preview_pictures(states, self.space.decode, process.position_name, turns, noun)
