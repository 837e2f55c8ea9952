"""The diffusion task: training, validation at fixed noise, and sampling."""

from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torchmetrics import Metric
from tqdm import tqdm

from taskzoo.core.outputs import OutputFolder, Writer
from taskzoo.core.published import Imported, Signature
from taskzoo.core.seeds import derive_seed
from taskzoo.core.task import Task
from taskzoo.datamodules.diffusion import DiffusionBatch, SampleRequest
from taskzoo.errors import UserError, check_at_least, parse_size
from taskzoo.io.tensor_files import WeightsFile
from taskzoo.metrics.images import SampleMean
from taskzoo.models.unet import UNet
from taskzoo.tasks.diffusion import from_diffusers, from_original
from taskzoo.tasks.diffusion.baseline import fit_pixel_statistics, linear_noise_estimate
from taskzoo.tasks.diffusion.conditioning import Conditioning
from taskzoo.tasks.diffusion.distances import Distances
from taskzoo.tasks.diffusion.pictures import preview_pictures
from taskzoo.tasks.diffusion.process import NoiseProcess
from taskzoo.tasks.diffusion.sampling import Sampler, SeededNoise, State
from taskzoo.tasks.diffusion.writer import Generated, LabelledSampleWriter, SampleWriter

#: Each validation image is noised once in each of this many equal parts of the schedule.
VALIDATION_DRAWS = 4
#: Previews use the fast sampler for at most this many steps, whichever one is configured.
PREVIEW_STEPS = 20


class Denoising(NamedTuple):
    noise_error: Tensor  # B: the mean squared error in the noise, whatever the network is trained to give
    objective: Tensor | None = None  # B: the training loss on the same draws
    #: Where a distance was asked for: batches of samples in -1..1, each with its seeds.
    generated: Sequence[tuple[Tensor, Sequence[int]]] = ()


class Diffusion(Task[DiffusionBatch, Denoising, UNet]):
    """DDPM with noise or v prediction. conf/task/diffusion.yaml explains each argument."""

    batch_type = DiffusionBatch
    inherited = ("image_size", "channels", "conditional", "schedule", "timesteps", "beta_range", "prediction")
    baseline_name = "per-pixel linear"
    baseline_samples = 2000
    preview_samples = 1  # the previews show fixed noise, not the batch, so once is enough
    preview_titles = ("samples", "trajectory")

    def __init__(
        self,
        model: UNet,
        image_size: int | Sequence[int] = 32,
        channels: int | None = None,
        schedule: str = "linear",
        timesteps: int = 1000,
        beta_range: Sequence[float] | None = None,
        prediction: str = "noise",
        min_snr: float | None = None,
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
        inception_file: str | None = None,
        dinov2_root: str | None = None,
        config_file: str | None = None,
        **shared: Any,
    ) -> None:
        super().__init__(model, **shared)
        self.image_shape = (model.channels, *_halvable(image_size, model.size_multiple))
        if channels not in (None, model.channels):
            raise UserError(f"task.channels={channels}, but the network has {model.channels}.")
        self.process = self.keep_frozen(NoiseProcess(schedule, timesteps, beta_range, prediction, min_snr))
        power = self.process.signal_power
        self.sampler = Sampler(power, sampler, sampling_steps, spacing, eta, variance, clip)
        self.preview_sampler = Sampler(power, steps=min(len(self.sampler.times), PREVIEW_STEPS), clip=clip)
        check_at_least("task.preview_count", preview_count, 0)
        self.preview_count = preview_count
        self.conditioning = Conditioning((conditional and classes) or (), label_dropout, guidance, class_name)
        if conditional and not 0 < len(self.classes) == model.num_classes:
            raise UserError(
                f"task.conditional=true, but task.classes names {len(self.classes)} classes and the network "
                f"has {model.num_classes}. Classes are learnt in training, from subfolders."
            )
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
        error = self._squared_error(batch.image, batch.noise, step, self.conditioning.training_labels(batch))
        return {"denoising": (error * self.process.loss_weight[step]).mean()}

    def _squared_error(self, image: Tensor, noise: Tensor, step: Tensor, labels: Tensor | None) -> Tensor:
        process = self.process
        output: Tensor = self.network(
            process.add_noise(image, noise, step), process.network_time(step), labels
        )
        return (output.float() - process.target(image, noise, step)).square().mean((1, 2, 3))

    # Validation.

    def _fixed_draws(self, batch: DiffusionBatch) -> Iterator[tuple[Tensor, Tensor]]:
        seeds = [derive_seed(seed, "score") for seed in batch.seed.tolist()]
        noise = SeededNoise(seeds, self.image_shape, self.device)
        for part in range(VALIDATION_DRAWS):
            yield noise(), self.process.step_at((part + batch.time) / VALIDATION_DRAWS)

    def predict(self, batch: DiffusionBatch) -> Denoising:
        labels, errors, objectives = self.conditioning.true_labels(batch), [], []
        for noise, step in self._fixed_draws(batch):
            error = self._squared_error(batch.image, noise, step, labels)
            errors.append(self.process.as_noise_error(error, step))
            objectives.append(error * self.process.loss_weight[step])
        share, generated = self.distances.share_of(batch) if self.distances.names else [], []
        for start in range(0, len(share), len(batch.name)):
            rows, seeds = zip(*share[start : start + len(batch.name)], strict=True)
            generated.append((self._generate(seeds, None if labels is None else labels[list(rows)]), seeds))
        return Denoising(torch.stack(errors).mean(0), torch.stack(objectives).mean(0), generated)

    def validation_loss(self, batch: DiffusionBatch, prediction: Denoising) -> dict[str, Tensor]:
        assert prediction.objective is not None
        return {"denoising": prediction.objective.mean()}

    def build_metrics(self) -> dict[str, Metric]:
        return {"loss": SampleMean(), **self.distances.metrics()}

    def update_metrics(
        self, metrics: Mapping[str, Metric], batch: DiffusionBatch, prediction: Denoising
    ) -> None:
        metrics["loss"].update(prediction.noise_error)
        if self.distances.names and prediction.objective is not None:  # the baseline generates nothing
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
            errors.append((estimate - noise).square().mean((1, 2, 3)))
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
        return Signature(inputs, {output: "B x C x H x W"}, self.model.size_multiple)

    @classmethod
    def recognise(cls, file: WeightsFile, args: Mapping[str, Any]) -> Imported | None:
        return from_diffusers.recognise(file) if file.path.is_dir() else from_original.recognise(file, args)

    @classmethod
    def settings(cls, args: Mapping[str, Any]) -> dict[str, Any]:
        return from_original.read_settings(args["config_file"]) if args.get("config_file") else {}

    @classmethod
    def stand_ins(cls, args: Mapping[str, Any], folder: Path) -> dict[str, Any]:
        return {"channels": args.get("channels") or 3}  # the bundled digits are grey

    def adapt_weights(self, state: dict[str, Tensor], args: Mapping[str, Any]) -> dict[str, Tensor]:
        return self.conditioning.adapt(state, args.get("classes") or ())


def _halvable(image_size: int | Sequence[int], multiple: int) -> tuple[int, int]:
    size = parse_size("task.image_size", image_size)
    if any(side % multiple for side in size):
        nearest = [max(1, (side + multiple // 2) // multiple) * multiple for side in size]
        raise UserError(
            f"task.image_size={image_size} cannot be halved at each level of this UNet: sides must be "
            f"multiples of {multiple}. The nearest valid size is "
            f"{nearest[0] if isinstance(image_size, int) else nearest}."
        )
    return size
