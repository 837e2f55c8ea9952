"""The diffusion task: training, validation at fixed noise, and sampling."""

from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torchmetrics import Metric
from tqdm import tqdm

from taskzoo.core.bounds import FloatOrInfinity
from taskzoo.core.outputs import OutputFolder, Writer
from taskzoo.core.published import Imported, Signature
from taskzoo.core.seeds import derive_seed
from taskzoo.core.task import Task
from taskzoo.datamodules.diffusion import DiffusionBatch, SampleRequest
from taskzoo.errors import UserError, check_at_least, check_within
from taskzoo.io.tensor_files import WeightsFile
from taskzoo.losses.weights import loss_weights
from taskzoo.metrics.images import SampleMean
from taskzoo.models.unet import pretrained
from taskzoo.tasks.diffusion.baseline import fit_pixel_statistics, linear_noise_estimate
from taskzoo.tasks.diffusion.conditioning import Conditioning
from taskzoo.tasks.diffusion.distances import Distances
from taskzoo.tasks.diffusion.model_checks import check_classes, choose_image_shape, run_model, size_multiple
from taskzoo.tasks.diffusion.pictures import preview_pictures
from taskzoo.tasks.diffusion.process import NoiseProcess
from taskzoo.tasks.diffusion.protocol import Denoiser
from taskzoo.tasks.diffusion.sampling import Sampler, SeededNoise, State
from taskzoo.tasks.diffusion.writer import Generated, LabelledSampleWriter, SampleWriter

#: Each validation image is noised once in each of this many equal parts of the schedule.
VALIDATION_DRAWS = 4
#: Previews use the fast sampler for at most this many steps, whichever one is configured.
PREVIEW_STEPS = 20
MAX_PREVIEWS = 4096


class Denoising(NamedTuple):
    noise_error: Tensor  # B: the mean squared error in the noise, whatever the network is trained to give
    terms: dict[str, Tensor] | None = None  # the training loss on the same draws; the baseline has none
    #: Where a distance was asked for: batches of samples in -1..1, each with its seeds.
    generated: Sequence[tuple[Tensor, Sequence[int]]] = ()


class Diffusion(Task[DiffusionBatch, Denoising]):
    """DDPM with noise or v prediction.

    Args:
        model: Any module that meets `Denoiser`.
        image_size: A side, or the height and the width.
        channels: 1 for grey or 3 for colour. None takes the model's.
        schedule: How the noise grows: linear or cosine.
        timesteps: T, the number of steps in the schedule.
        beta_range: The first and last beta of the linear schedule. None is 0.1 / T and 20 / T.
        prediction: What the model is trained to give: noise or v.
        min_snr: The cap of min-SNR loss weighting, such as 5. None weighs all steps alike.
        conditional: Whether the model is given each image's class.
        classes: The names of the classes, in the order of their labels.
        label_dropout: The share of samples that are trained without their class, which guidance needs.
        sampler: dpmpp_2m, ddim or ddpm.
        sampling_steps: The model's evaluations for a sample. None is 20, 50 and T for those three.
        spacing: How those steps are spread: uniform or quadratic. auto is quadratic for dpmpp_2m only.
        eta: How much fresh noise ddim adds, where 1 is as much as ddpm.
        variance: The variance of ddpm's fresh noise: small or large.
        clip: Whether each estimate of the image is kept within -1..1.
        guidance: The scale of classifier-free guidance. Above 1, samples follow their class more closely.
        class_name: The class to sample. None takes the classes in turn.
        preview_count: How many samples each validation shows.
        metrics: The distances to score: any of fid, kid and fd_dinov2.
        metric_samples: How many images to generate for them. None is one for each real image.
        inception_file: The Inception weights for fid and kid. None downloads them.
        dinov2_root: The folder of DINOv2-small, for fd_dinov2. None downloads it.
        config_file: A JSON file of the original script, which `settings` and `recognise` read.
        losses: The weight of `denoising`, the squared error. None is 1; 0 leaves only the user's own losses.
        **shared: The arguments of every task, such as `ema_decay`.
    """

    model_protocol = Denoiser
    batch_type = DiffusionBatch
    inherited = ("image_size", "channels", "conditional", "schedule", "timesteps", "beta_range", "prediction")
    fixed_on_resume = ("classes",)
    baseline_name = "per-pixel linear"
    baseline_samples = 2000
    preview_samples = 1  # the previews show fixed noise, not the batch, so once is enough
    preview_titles = ("samples", "trajectory")

    def __init__(
        self,
        model: nn.Module,
        image_size: int | Sequence[int] = 32,
        channels: int | None = None,
        schedule: str = "linear",
        timesteps: int = 1000,
        beta_range: Sequence[float] | None = None,
        prediction: str = "noise",
        min_snr: FloatOrInfinity | None = None,
        conditional: bool = False,
        classes: Sequence[str | int] | None = None,
        label_dropout: float = 0.1,
        sampler: str = "dpmpp_2m",
        sampling_steps: int | None = None,
        spacing: str = "auto",
        eta: float = 0.0,
        variance: str = "small",
        clip: bool = True,
        guidance: float = 1.0,
        class_name: str | int | None = None,
        preview_count: int = 16,
        metrics: Sequence[str] | str = (),
        metric_samples: int | None = None,
        inception_file: str | Path | None = None,
        dinov2_root: str | Path | None = None,
        config_file: str | Path | None = None,
        losses: Mapping[str, float | None] | None = None,
        **shared: Any,
    ) -> None:
        super().__init__(model, **shared)
        self.image_shape = choose_image_shape(model, channels, image_size)
        weights = loss_weights(losses or None, ("denoising",), has_extra_losses=bool(self.extra_losses))
        self.denoising_weight = weights.get("denoising", 0.0)
        self.process = self.keep_frozen(NoiseProcess(schedule, timesteps, beta_range, prediction, min_snr))
        power = self.process.signal_power
        self.sampler = Sampler(power, sampler, sampling_steps, spacing, eta, variance, clip)
        self.preview_sampler = Sampler(power, steps=min(len(self.sampler.times), PREVIEW_STEPS), clip=clip)
        check_within("task.preview_count", preview_count, 0, MAX_PREVIEWS)
        self.preview_count = preview_count
        names = classes if conditional and classes else ()
        self.conditioning = Conditioning(names, label_dropout, guidance, class_name)
        if conditional:
            check_classes(model, self.classes)
        self.distances = Distances(metrics, metric_samples, inception_file, dinov2_root)

    @property
    def classes(self) -> list[str]:
        return self.conditioning.classes

    def load_frozen(self, stage: str) -> None:
        if stage == "validate":
            for network in self.distances.load():
                self.keep_frozen(network)

    # Training.

    def loss(self, batch: DiffusionBatch) -> dict[str, Tensor]:
        step = self.process.step_at(batch.time)
        labels = self.conditioning.training_labels(batch)
        output, target = self._output_and_target(batch.image, batch.noise, step, labels)
        objective = _squared_error(output, target) * self.process.loss_weight[step]
        return self._weighted(objective) | self.extra_terms(output, target)

    def _output_and_target(
        self, image: Tensor, noise: Tensor, step: Tensor, labels: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        noisy = self.process.add_noise(image, noise, step)
        output = run_model(self.network, noisy, self.process.network_time(step), labels)
        return output, self.process.target(image, noise, step)

    def _weighted(self, objective: Tensor) -> dict[str, Tensor]:
        return {"denoising": self.denoising_weight * objective.mean()} if self.denoising_weight else {}

    # Validation.

    def _fixed_draws(self, batch: DiffusionBatch) -> Iterator[tuple[Tensor, Tensor]]:
        seeds = [derive_seed(seed, "score") for seed in batch.seed.tolist()]
        noise = SeededNoise(seeds, self.image_shape, self.device)
        for part in range(VALIDATION_DRAWS):
            yield noise(), self.process.step_at((part + batch.time) / VALIDATION_DRAWS)

    def predict(self, batch: DiffusionBatch) -> Denoising:
        labels = self.conditioning.true_labels(batch)
        errors = []
        objectives = []
        extras = []
        for noise, step in self._fixed_draws(batch):
            output, target = self._output_and_target(batch.image, noise, step, labels)
            error = _squared_error(output, target)
            errors.append(self.process.as_noise_error(error, step))
            objectives.append(error * self.process.loss_weight[step])
            extras.append(self.extra_terms(output, target))
        terms = self._weighted(torch.stack(objectives).mean(0))
        terms |= {name: torch.stack([draw[name] for draw in extras]).mean() for name in self.extra_losses}
        return Denoising(torch.stack(errors).mean(0), terms, self._samples_for_distances(batch, labels))

    def _samples_for_distances(
        self, batch: DiffusionBatch, labels: Tensor | None
    ) -> list[tuple[Tensor, Sequence[int]]]:
        """Generate this batch's share of the samples, in parts no larger than the batch."""
        share = self.distances.share_of(batch) if self.distances.names else []
        parts: list[tuple[Tensor, Sequence[int]]] = []
        for start in range(0, len(share), len(batch.name)):
            rows, seeds = zip(*share[start : start + len(batch.name)], strict=True)
            parts.append((self._generate(seeds, None if labels is None else labels[list(rows)]), seeds))
        return parts

    def validation_loss(self, batch: DiffusionBatch, prediction: Denoising) -> dict[str, Tensor]:
        assert prediction.terms is not None
        return prediction.terms

    def build_metrics(self) -> dict[str, Metric]:
        return {"loss": SampleMean(), **self.distances.metrics()}

    def update_metrics(
        self, metrics: Mapping[str, Metric], batch: DiffusionBatch, prediction: Denoising
    ) -> None:
        metrics["loss"].update(prediction.noise_error)
        if self.distances.names and prediction.terms is not None:  # the baseline generates nothing
            self.distances.update(metrics, batch.image, batch.seed.tolist(), real=True)
            for images, seeds in prediction.generated:
                self.distances.update(metrics, images, seeds, real=False)

    def sample_scores(self, batch: DiffusionBatch, prediction: Denoising) -> dict[str, Tensor]:
        return {"loss": prediction.noise_error}

    def fit_baseline(self, batches: Iterable[DiffusionBatch]) -> dict[str, Tensor]:
        return fit_pixel_statistics(batch.image for batch in batches)

    def baseline(self, batch: DiffusionBatch) -> Denoising | None:
        if not self.baseline_state or self.baseline_state["mean"].shape != self.image_shape:
            return None
        errors = []
        for noise, step in self._fixed_draws(batch):
            noisy = self.process.add_noise(batch.image, noise, step)
            estimate = linear_noise_estimate(self.baseline_state, self.process, noisy, step)
            errors.append(_squared_error(estimate, noise))
        return Denoising(torch.stack(errors).mean(0))

    def preview(self, batch: DiffusionBatch, prediction: Denoising) -> dict[str, Tensor]:
        if not self.preview_count:
            return {}
        seeds = [derive_seed("preview", number) for number in range(self.preview_count)]
        labels = self.conditioning.sample_labels(torch.arange(len(seeds), device=self.device))
        return preview_pictures(
            self.trajectory(seeds, labels, self.preview_sampler), self.conditioning.period
        )

    # Sampling.

    def denoise(self, noisy: Tensor, step: int, labels: Tensor | None = None) -> Tensor:
        """Estimate the clean images at one step, with guidance where there are labels."""
        time = self.process.network_time(torch.full((1,), step, device=noisy.device))
        output = self.conditioning.guided(self.network, noisy, time, labels)
        return self.process.clean_estimate(noisy, output, step)

    def trajectory(
        self, seeds: Sequence[int], labels: Tensor | None = None, sampler: Sampler | None = None
    ) -> Iterator[State]:
        """Yield the states on the way from each seed's noise to its image."""
        noise = SeededNoise(seeds, self.image_shape, self.device)
        return (sampler or self.sampler).trajectory(partial(self.denoise, labels=labels), noise)

    def _generate(self, seeds: Sequence[int], labels: Tensor | None) -> Tensor:
        states = tqdm(
            self.trajectory(seeds, labels),
            desc=f"Sampling {len(seeds)} images",
            total=len(self.sampler.times),
            unit="step",
            leave=False,
            delay=2,
            disable=None if self.global_rank == 0 else True,
        )
        images: Tensor = deque(states, maxlen=1)[0].clean
        if not images.isfinite().all():
            raise UserError("The network gives NaN or infinity. Try precision=32, or an earlier checkpoint.")
        return images.clamp(-1, 1)

    @torch.no_grad()
    def sample(
        self, count: int = 16, seed: int = 0, class_name: str | int | None = None, batch_size: int = 64
    ) -> Tensor:
        """Return the images that `predict` writes for this `count` and `seed`: N x C x H x W in 0..1."""
        check_at_least("count", count)
        parts = []
        for numbers in torch.arange(count, device=self.device).split(batch_size):
            seeds = [derive_seed(seed, "predict", number) for number in numbers.tolist()]
            parts.append(self._generate(seeds, self.conditioning.sample_labels(numbers, class_name)))
        return (torch.cat(parts) + 1) / 2

    def infer(self, batch: SampleRequest) -> Generated:
        labels = self.conditioning.sample_labels(batch.number)
        names = None if labels is None else [self.classes[label] for label in labels.tolist()]
        return Generated((self._generate(batch.seed.tolist(), labels) + 1) / 2, names)

    def writer(self, folder: OutputFolder) -> Writer:
        return (LabelledSampleWriter if self.classes else SampleWriter)(folder, self.conditioning.period)

    # Exporting and importing.

    def example_inputs(self, count: int) -> tuple[Tensor, ...]:
        inputs = torch.randn(count, *self.image_shape), 1000 * torch.rand(count)
        return (*inputs, torch.randint(len(self.classes) + 1, (count,))) if self.classes else inputs

    def signature(self) -> Signature:
        inputs = {
            "noisy": "B x C x H x W: an image in -1..1, scaled and noised to step t",
            "time": f"B, float32: 1000 t / T, where T = {self.process.timesteps}",
        }
        if self.classes:
            inputs["labels"] = f"B, int64: an index into the classes, or {len(self.classes)} for none"
        output = "v" if self.process.predicts_v else "noise"
        return Signature(inputs, {output: "B x C x H x W"}, size_multiple(self.model))

    @classmethod
    def recognise(cls, file: WeightsFile, args: Mapping[str, Any]) -> Imported | None:
        return pretrained.recognise(file, args)

    @classmethod
    def settings(cls, args: Mapping[str, Any]) -> dict[str, Any]:
        return pretrained.read_settings(args["config_file"]) if args.get("config_file") else {}

    @classmethod
    def stand_ins(cls, args: Mapping[str, Any], folder: Path) -> dict[str, Any]:
        return {
            "channels": args.get("channels") or 3
        }  # the recipe is for colour, but the stand-in digits are grey

    def adapt_weights(self, state: dict[str, Tensor], args: Mapping[str, Any]) -> dict[str, Tensor]:
        return self.conditioning.match_by_name(self.model, state, args.get("classes") or ())


def _squared_error(output: Tensor, target: Tensor) -> Tensor:
    """Return each image's mean squared error."""
    return (output - target).square().mean((1, 2, 3))
