"""Trains a style-based generator against StyleGAN2's discriminator.

Unlike in NVIDIA's trainer, both networks and the lazy penalties share one optimizer step, so the learning rates need
no correction. A path length is compared with the running mean of the steps before.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple

import torch
from pydantic import Field
from torch import Tensor
from torchmetrics import Metric

from taskzoo.core.adversarial import Adversary
from taskzoo.core.bounds import MAX_STEPS, Fraction, bounded
from taskzoo.core.data import AnyData
from taskzoo.core.data.samplers import group_size
from taskzoo.core.outputs import OutputFolder, Writer
from taskzoo.core.protocols import offers
from taskzoo.core.published import Signature
from taskzoo.core.seeds import derive_seed
from taskzoo.core.step.loop import datamodule_of
from taskzoo.core.task import Task
from taskzoo.core.tolerances import Limited
from taskzoo.datamodules.gan import MAX_COUNT, GANBatch, GroupSize, InterpolationSteps, SampleRequest
from taskzoo.errors import UserError
from taskzoo.losses.weighted_sum import WeightedSum
from taskzoo.metrics.distances import DistanceName, Distances
from taskzoo.metrics.patches import PatchDistance
from taskzoo.models.stylegan2 import pretrained
from taskzoo.models.stylegan2.discriminator import Discriminator
from taskzoo.models.stylegan2.generator import Side, Widths, widths_for
from taskzoo.tasks.gan.augment import TRANSFORMS, Transform, augmented
from taskzoo.tasks.gan.baseline import draw_normal, fit_normal
from taskzoo.tasks.gan.protocol import Generator, TakesNoise
from taskzoo.tasks.gan.styles import AUGMENTATION, draw_w, mixed_codes, path_lengths, twice_differentiable
from taskzoo.tasks.gan.writer import SampleWriter, sample_grid

#: DiffAugment helps below this many training images, and harms a little well above it.
FEW_IMAGES = 20_000
#: How far each step moves the running means of the path length and of w.
PATH_MEAN_RATE = 0.01
W_MEAN_RATE = 0.005
W_DRAWS = 32  # in each step, for the mean of w
PREVIEWED = 32

Period = Annotated[int, Field(ge=1, le=MAX_STEPS)]


class Source(NamedTuple):
    """The generator or the baseline. Scoring draws from it in parts, since all samples may not fit in memory."""

    draw: Callable[[Tensor], Tensor]  # from seeds to images in -1..1
    is_network: bool


class GAN(Task[GANBatch, Source, Any]):
    """StyleGAN2's training (Karras et al., 2020), with DiffAugment for small sets.

    Args:
        model: Any module that meets `Generator`.
        image_size: The side to which each image's largest central square is scaled.
        losses: The weights of `gan` and of the path length penalty, `path_length`; 0 turns a term off.
        path_length_every: The path length penalty is taken once in so many steps, on half of the batch.
        r1_every: The R1 penalty is taken once in so many steps.
        r1_weight: R1's gamma, the first key to tune: raise it if samples lose variety. `auto` is 0.0002 times an
            image's pixels, over the global batch.
        mixing: The chance that a training sample's finer styles come from a second z.
        augment: DiffAugment's changes to all that the discriminator sees. None is all three below 20,000 training
            images, and otherwise none.
        deviation_group: How many samples the discriminator compares, to notice a lack of variety.
        discriminator_widths: The discriminator's channels at sides 4, 8, 16 and so on. None takes the generator's.
        truncation: Below 1, samples are pulled towards the average one, and are cleaner but less varied.
        interpolation_steps: `predict` goes from one sample to the next in so many images.
        metrics: Further distances to score, beside `patch_swd`. Each needs a pretrained network.
        metric_samples: How many images are generated for the scores. None is one for each real image.
        inception_file: The Inception weights for fid and kid. None downloads them.
        dinov2_root: The folder of DINOv2-small, for fd_dinov2. None downloads it.
        **shared: The arguments of every task, such as `ema_decay`.
    """

    batch_type = GANBatch
    model_protocol = Generator
    lead_metric = "patch_swd"
    baseline_name = "normal distribution"
    baseline_samples = 2000
    preview_samples = 1  # the preview shows fixed seeds, not the batch, so once is enough
    previews_show_samples = False
    preview_titles = ("samples",)
    weight_readers = (pretrained.recognise,)
    inherited = ("image_size", "discriminator_widths")
    training_only = (
        *("path_length_every", "r1_every", "r1_weight", "mixing", "augment"),
        *("deviation_group", "discriminator_widths"),
    )

    mean_path_length: Tensor

    @bounded("task")
    def __init__(
        self,
        model: torch.nn.Module,
        *,
        image_size: Side = 256,
        losses: Mapping[str, float | None] | None = None,
        path_length_every: Period = 4,
        r1_every: Period = 16,
        r1_weight: Annotated[float, Field(ge=0, le=10_000)] | Literal["auto"] = "auto",
        mixing: Fraction = 0.9,
        augment: Sequence[Transform] | None = None,
        deviation_group: GroupSize = 4,
        discriminator_widths: Widths | None = None,
        truncation: Annotated[float, Field(ge=0, le=10)] = 1.0,
        interpolation_steps: InterpolationSteps = 1,
        metrics: Sequence[DistanceName] | DistanceName = (),
        metric_samples: Annotated[int, Field(ge=2, le=MAX_COUNT)] | None = None,
        inception_file: str | Path | None = None,
        dinov2_root: str | Path | None = None,
        **shared: Any,
    ) -> None:
        super().__init__(model, **shared)
        self.image_size = image_size
        losses = {"gan": 1.0, "path_length": 2.0} if losses is None else losses
        self.weights = WeightedSum(losses, ("gan", "path_length"), bool(self.extra_losses)).weights
        if "gan" not in self.weights and not self.extra_losses:
            raise UserError("task.losses.gan=0 leaves nothing that learns from the images. Set it to 1.")
        self.path_length_every = path_length_every
        self.r1_every = r1_every
        self.r1_weight = r1_weight
        self.mixing = mixing
        self.augment = list(TRANSFORMS) if augment is None else augment
        self.deviation_group = deviation_group
        self.discriminator_widths = discriminator_widths
        self.truncation = truncation
        self.interpolation_steps = interpolation_steps
        self.distances = Distances(metrics, metric_samples, inception_file, dinov2_root)
        self.takes_noise = offers(model, TakesNoise)
        self.is_path_step = "path_length" in self.weights
        self.register_buffer("mean_path_length", torch.zeros(()))

    # Building.

    def idle_arguments(self) -> dict[str, str]:
        causes = {name: cause for name, cause in self.distances.idle_arguments() if name != "metric_samples"}
        if "path_length" not in self.weights:
            causes["path_length_every"] = "Set task.losses.path_length, or leave it out."
        if not self.r1_weight:
            causes["r1_every"] = "Set task.r1_weight, or leave it out."
        if "gan" not in self.weights:
            names = ("r1_every", "r1_weight", "augment", "discriminator_widths")
            causes |= dict.fromkeys(names, "There is no discriminator. Set task.losses.gan, or leave it out.")
        if "validate" in self.network_set.stages_loaded:
            causes["interpolation_steps"] = "It is for predict. Leave it out here."
        return causes

    @classmethod
    def prepare(cls, args: Mapping[str, Any], data: AnyData, run_dir: Path) -> dict[str, Any]:
        known = {"image_size": args["image_size"]} if "image_size" in args else {}
        if args.get("augment") is None:
            known["augment"] = list(TRANSFORMS) if len(data.items["train"]) < FEW_IMAGES else []
        return known

    def load_frozen(self, stage: str) -> None:
        if stage == "validate":
            for network in self.distances.load():
                self.keep_frozen(network)

    def initialise_model(self) -> None:
        self._average_w(torch.arange(100 * W_DRAWS, device=self.device), rate=1.0)

    def build_adversary(self) -> Adversary | None:
        if "gan" not in self.weights:
            return None
        own = self.discriminator_widths or getattr(self.model, "widths", None)
        widths = widths_for(self.image_size, own, key="task.discriminator_widths")
        discriminator = Discriminator(widths, self.deviation_group, getattr(self.model, "conv_clamp", None))
        return Adversary(
            discriminator,
            weight=self.weights["gan"],
            r1_weight=self._gamma(batch=32),  # until `on_fit_start` knows the batch
            r1_every=self.r1_every,
            follows_weights=True,
        )

    def on_fit_start(self) -> None:
        super().on_fit_start()
        if self.adversary is not None and (data := datamodule_of(self)):
            batch = data.batch_size * self.trainer.world_size * self.trainer.accumulate_grad_batches
            self.adversary.r1_weight = self._gamma(batch)

    def _gamma(self, batch: int) -> float:
        return 0.0002 * self.image_size**2 / batch if self.r1_weight == "auto" else self.r1_weight

    # Training.

    def set_phase(self, step: int) -> bool:
        self.is_path_step = "path_length" in self.weights and step % self.path_length_every == 0
        return self.is_path_step

    def loss(self, batch: GANBatch) -> dict[str, Tensor]:
        codes = mixed_codes(self.network, batch.seed, self.mixing)
        fake = self.synthesise(codes, batch.seed)
        augment = partial(augmented, seeds=batch.seed + AUGMENTATION, names=self.augment)
        terms = self.adversarial_terms(fake, batch.image, augment=augment)
        if self.is_path_step:
            terms["path_length"] = self._path_penalty(codes, batch.seed)
        return terms | self.extra_terms(fake, batch.image)

    def _path_penalty(self, codes: Tensor, seeds: Tensor) -> Tensor:
        """Use the first half of each deviation group, which is the same samples on any number of devices."""
        size = group_size(len(seeds), self.deviation_group)
        codes, seeds = (
            each.unflatten(0, (-1, size))[:, : (size + 1) // 2].flatten(0, 1) for each in (codes, seeds)
        )
        with twice_differentiable(self.model):
            lengths = path_lengths(partial(self.synthesise, seeds=seeds), codes, seeds)
        self.report("path_length", lengths.mean())
        weight = self.weights["path_length"] * self.path_length_every
        return weight * (lengths - self.mean_path_length).square().mean()

    def end_step(self, step: int, reported: Sequence[Mapping[str, Tensor]]) -> None:
        """Move the running means, alike on all ranks."""
        self._average_w(derive_seed("w", step) // 2 + torch.arange(W_DRAWS, device=self.device), W_MEAN_RATE)
        if self.is_path_step:
            mean = self.trainer.strategy.reduce(
                torch.stack([each["path_length"] for each in reported]).mean()
            )
            self.mean_path_length.lerp_(mean.where(mean.isfinite(), self.mean_path_length), PATH_MEAN_RATE)

    @torch.no_grad()
    def _average_w(self, seeds: Tensor, rate: float) -> None:
        self.model.latent_avg.lerp_(draw_w(self.model, seeds).mean(0), rate)

    # Drawing.

    def synthesise(self, codes: Tensor, seeds: Tensor | None = None) -> Tensor:
        """Draw W+ codes with the noise of `seeds`, or else with the generator's fixed noise."""
        noise = [self.network.draw_noise(seeds)] if self.takes_noise and seeds is not None else []
        images: Tensor = self.network(codes, *noise)
        if images.shape[1:] != (3, self.image_size, self.image_size):
            raise UserError(
                f"model: it draws images of {' x '.join(map(str, images.shape[1:]))}, and "
                f"task.image_size={self.image_size} needs 3 x {self.image_size} x {self.image_size}."
            )
        return images

    def draw(self, w: Tensor, seeds: Tensor | None = None) -> Tensor:
        """Return the image of each w under `truncation`, in -1..1."""
        w = self.network.latent_avg + self.truncation * (w - self.network.latent_avg)
        return self.synthesise(w[:, None].expand(-1, self.network.n_styles, -1), seeds).float().clamp(-1, 1)

    def infer(self, batch: SampleRequest) -> Tensor:
        start, end = (draw_w(self.network, seeds) for seeds in (batch.seed, batch.next_seed))
        images = self.draw(start + batch.progress[:, None] * (end - start))
        if not images.isfinite().all():
            raise UserError("The network gives NaN. Try precision=32, or an earlier checkpoint.")
        return (images + 1) / 2

    def limited_results(self, batch: SampleRequest) -> list[Limited]:
        return [Limited.image(self.infer(batch))]

    def writer(self, folder: OutputFolder) -> Writer:
        return SampleWriter(folder, self.interpolation_steps)

    # Scoring. A discriminator's loss cannot rank checkpoints, so sets of images are compared.

    def predict(self, batch: GANBatch) -> Source:
        def draw(seeds: Tensor) -> Tensor:
            return self.draw(draw_w(self.network, seeds), seeds)

        return Source(partial(self.run_inference, draw), is_network=True)

    def fit_baseline(self, batches: Iterable[GANBatch]) -> dict[str, Tensor]:
        return fit_normal(batch.image for batch in batches)

    def baseline(self, batch: GANBatch) -> Source | None:
        draw = partial(draw_normal, self.baseline_state, self.image_size)
        return Source(draw, is_network=False) if self.baseline_state else None

    def validation_loss(self, batch: GANBatch, prediction: Source) -> dict[str, Tensor]:
        return self.extra_terms(prediction.draw(batch.seed), batch.image) if self.extra_losses else {}

    def build_metrics(self) -> dict[str, Metric]:
        # The distance is the `loss` too, which schedules and early stopping watch by default.
        return {
            "patch_swd": PatchDistance(self.image_size, ("patch_swd", "loss")),
            **self.distances.metrics(),
        }

    def update_metrics(self, metrics: Mapping[str, Metric], batch: GANBatch, prediction: Source) -> None:
        def update(images: Tensor, seeds: list[int], real: bool) -> None:
            metrics["patch_swd"].update(images, real)
            if self.distances.names and prediction.is_network:
                self.distances.update(metrics, images, seeds, real)

        update(batch.image, batch.seed.tolist(), real=True)
        share = [seed for _, seed in self.distances.share_of(batch)]
        size = len(batch.name)
        for seeds in (share[start : start + size] for start in range(0, len(share), size)):
            update(prediction.draw(torch.tensor(seeds, device=self.device)), seeds, real=False)

    def metric_definitions(self) -> dict[str, str]:
        # Training records none: a resumed run would read a new definition as a change in its scores.
        return {} if "fit" in self.network_set.stages_loaded else self.distances.definitions()

    def preview(self, batch: GANBatch, prediction: Source) -> dict[str, Tensor]:
        seeds = torch.tensor([derive_seed("preview", each) for each in range(PREVIEWED)], device=self.device)
        images = torch.cat([prediction.draw(part) for part in seeds.split(len(batch.name))])
        return {"samples": sample_grid(list((images + 1) / 2))}

    # Exporting.

    def forward(self, *tensors: Tensor) -> Tensor:
        return self.draw(self.network.map(tensors[0]))

    def example_inputs(self, count: int) -> tuple[Tensor, ...]:
        return (torch.randn(count, self.model.style_dim),)

    def signature(self) -> Signature:
        side = self.image_size
        return Signature(
            {"z": f"N x {self.model.style_dim}, standard normal"},
            {"image": f"N x 3 x {side} x {side}, RGB in -1..1, at a truncation of {self.truncation:g}"},
        )
