"""Trains an encoder E so that a frozen generator G reconstructs its input: G(E(x)) = x."""

import logging
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from numpy.typing import ArrayLike
from torch import Tensor
from torchmetrics import Metric

from taskzoo.core.data import DataModule
from taskzoo.core.outputs import OutputFolder, Writer
from taskzoo.core.pictures import stacked
from taskzoo.core.published import Imported, Signature
from taskzoo.core.task import Task
from taskzoo.datamodules.inversion import InversionBatch, car_rows
from taskzoo.errors import UserError, check_at_least, check_choice
from taskzoo.io.tensor_files import WeightsFile
from taskzoo.metrics.images import SampleMean, psnr, ssim
from taskzoo.models.style_encoder import INITIALISERS, StyleEncoder
from taskzoo.models.stylegan2 import StyleGAN2
from taskzoo.models.stylegan2.files import hash_generator
from taskzoo.tasks.inversion import published
from taskzoo.tasks.inversion.demo import DEMO_FILE, fit_demo_generator
from taskzoo.tasks.inversion.generator import check_match, open_generator, pool
from taskzoo.tasks.inversion.objective import ARCFACE_SOURCE, Objective, existing
from taskzoo.tasks.inversion.trunks import TRUNK_STARTS, start_from_arcface, start_from_imagenet
from taskzoo.tasks.inversion.writer import InversionWriter, Reconstruction, side_by_side

log = logging.getLogger(__name__)

METRICS = ("mse", "psnr", "ssim", "lpips", "arcface_similarity")


class Inversion(Task[InversionBatch, Reconstruction, StyleEncoder]):
    """Images are RGB in -1..1; codes are N x `n_styles` x `style_dim`. docs/tasks/inversion.md has the keys."""

    batch_type = InversionBatch
    lead_metric = "mse"
    higher_is_better = ("psnr", "ssim", "arcface_similarity")
    inherited = ("generator", "generator_hash", "image_size", "car_crop", "start_from_average")
    baseline_name = "mean image"
    baseline_samples = 512
    preview_titles = ("reconstructions",)

    def __init__(
        self,
        model: StyleEncoder,
        generator: str | Path | None = None,
        generator_hash: str | None = None,
        image_size: int = 256,
        face_pool: bool = True,
        car_crop: bool = False,
        losses: Mapping[str, float | None] | None = None,
        alexnet_file: str | Path | None = None,
        lpips_file: str | Path | None = None,
        arcface_file: str | Path | None = None,
        moco_file: str | Path | None = None,
        start_from_average: bool = True,
        init: str = "none",
        trunk_start: str = "random",
        imagenet_file: str | Path | None = None,
        refine_steps: int = 0,
        refine_lr: float = 0.02,
        demo_generator: Mapping[str, Any] | None = None,  # read by `prepare`
        **shared: Any,
    ) -> None:
        super().__init__(model, **shared)
        check_choice("task.init", init, ("none", *INITIALISERS))
        check_choice("task.trunk_start", trunk_start, ("random", *TRUNK_STARTS))
        check_at_least("task.image_size", image_size)
        check_at_least("task.refine_steps", refine_steps, 0)
        check_at_least("task.refine_lr", refine_lr, 0)
        if image_size > model.input_size:
            raise UserError(
                f"task.image_size={image_size} is more than this encoder takes: its heads are built for at most "
                f"{model.input_size} px. Lower it, or train a new encoder with model.input_size={image_size}."
            )
        if trunk_start != "random" and model.trunk != TRUNK_STARTS[trunk_start][0]:
            raise UserError(
                f"task.trunk_start={trunk_start} does not fit model.trunk={model.trunk}. "
                f"Use model={TRUNK_STARTS[trunk_start][1]}, or task.trunk_start=random."
            )
        files = {"alexnet": alexnet_file, "lpips": lpips_file, "arcface": arcface_file, "moco": moco_file}
        self.objective = Objective(losses, {f"{name}_file": file for name, file in files.items()})
        self.generator_file, self.generator_hash = generator, generator_hash
        self.image_size, self.face_pool, self.car_crop = image_size, face_pool, car_crop
        self.image_height = len(range(image_size)[car_rows(image_size)]) if car_crop else image_size
        self.start_from_average, self.init, self.trunk_start = start_from_average, init, trunk_start
        self.arcface_file, self.imagenet_file = arcface_file, imagenet_file
        self.refine_steps, self.refine_lr = refine_steps, refine_lr
        self._generator: StyleGAN2 | None = None

    # Building.

    @classmethod
    def recognise(cls, file: WeightsFile, args: Mapping[str, Any]) -> Imported | None:
        return published.recognise(file, args)

    @classmethod
    def prepare(cls, args: Mapping[str, Any], data: DataModule[Any, Any], run_dir: Path) -> dict[str, Any]:
        file = args.get("generator")
        if not file and args.get("demo_generator"):
            file = run_dir / DEMO_FILE
            images = torch.cat([batch.image for batch in data.plain_training_batches(2048)])
            fit_demo_generator(images, file, **args["demo_generator"])
        generator = open_generator(file, args.get("generator_hash"))
        return {
            "generator": str(file),
            "generator_hash": hash_generator(generator),
            "n_styles": generator.n_styles,
            "style_dim": generator.style_dim,
        }

    @classmethod
    def stand_ins(cls, args: Mapping[str, Any], folder: Path) -> dict[str, Any]:
        if args.get("generator"):
            return {}
        log.info("No task.generator was given, so one of 1024 px with random weights stands in.")
        torch.save({"g_ema": StyleGAN2().state_dict()}, file := folder / "stand_in.pt")
        return {"generator": str(file)}

    def adapt_weights(self, state: dict[str, Tensor], args: Mapping[str, Any]) -> dict[str, Tensor]:
        check_match(state["latent_avg"].shape, self.generator, self.generator_file)
        return state

    @property
    def generator(self) -> StyleGAN2:
        """The frozen StyleGAN2, loaded on first use."""
        return self._load_generator() if self._generator is None else self._generator

    def _load_generator(self) -> StyleGAN2:
        with torch.inference_mode(False):  # refinement differentiates through it
            generator = open_generator(self.generator_file, self.generator_hash)
            check_match((self.model.n_styles, self.model.style_dim), generator, self.generator_file)
            self._generator = self.keep_frozen(generator)
        return generator

    def load_frozen(self, stage: str) -> None:
        side = self.generator.size
        if stage != "predict" and not self.face_pool and side != self.image_size:
            raise UserError(
                f"task.face_pool=false leaves reconstructions at {side} px, so they cannot be compared with "
                f"images of task.image_size={self.image_size}. Set task.face_pool=true, or task.image_size={side}."
            )
        if stage == "fit" or self.refine_steps:
            self._load_loss_networks()
        if stage == "validate":
            for network in self.objective.load_for_scoring(self.image_height, self.image_size):
                self.keep_frozen(network)
        if stage == "fit" and self.model.is_new:
            self._start_encoder()

    def _load_loss_networks(self) -> None:
        for network in self.objective.load_weighted(self.image_height, self.image_size):
            self.keep_frozen(network)

    def _start_encoder(self) -> None:
        way_out = ", or do without: task.trunk_start=random"
        if self.init != "none":
            self.model.initialise(self.init)
        if self.trunk_start == "imagenet":
            start_from_imagenet(self.model, existing("imagenet_file", self.imagenet_file, way_out))
        elif self.trunk_start == "arcface":
            if not (file := existing("arcface_file", self.arcface_file, way_out)):
                raise UserError(
                    f"task.trunk_start=arcface needs {ARCFACE_SOURCE}. Name it with task.arcface_file=FILE{way_out}."
                )
            start_from_arcface(self.model, file)
        if self.start_from_average:
            self.model.latent_avg.copy_(self.generator.latent_avg)
        if self.ema is not None:
            self.ema.load_state_dict(self.model.state_dict())

    # Training and scoring.

    def _render(self, codes: Tensor, noise: Sequence[Tensor] | None = None, pooled: bool = True) -> Tensor:
        image: Tensor = self.generator(codes, noise)
        image = pool(image, self.image_size) if pooled else image
        return image[:, :, car_rows(image.shape[2])] if self.car_crop else image

    @torch.no_grad()
    def _target(self, batch: InversionBatch) -> Tensor:
        if batch.image.numel():
            return batch.image
        seeds = batch.seed + 1  # a stream of its own: the encoder is never told a photo's noise either
        return self._render(self.generator.draw_codes(seeds), self.generator.draw_noise(seeds)).clamp(-1, 1)

    def _mean_terms(self, image: Tensor, codes: Tensor, target: Tensor) -> dict[str, Tensor]:
        terms = self.objective.terms(image, target, codes - self.generator.latent_avg)
        return {name: term.mean() for name, term in terms.items()}

    def loss(self, batch: InversionBatch) -> dict[str, Tensor]:
        target = self._target(batch)
        codes = self.network(target)
        noise = self.generator.draw_noise(batch.seed) if self.training else None
        return self._mean_terms(self._render(codes, noise), codes, target)

    def predict(self, batch: InversionBatch) -> Reconstruction:
        target = self._target(batch)
        codes = self.refine(target, self.network(target), self.refine_steps)
        return Reconstruction(self._render(codes, pooled=self.face_pool), codes, target)

    def validation_loss(self, batch: InversionBatch, prediction: Reconstruction) -> dict[str, Tensor]:
        return self._mean_terms(prediction.image, prediction.codes, prediction.target)

    def sample_scores(self, batch: InversionBatch, prediction: Reconstruction) -> dict[str, Tensor]:
        image, target = prediction.image.clamp(-1, 1), prediction.target  # as `predict` would save it
        scores = {
            "mse": (image.double() - target).square().mean((1, 2, 3)),
            "psnr": psnr(image, target, peak=2.0),
            "ssim": ssim((image + 1) / 2, (target + 1) / 2),
        }
        networks = self.objective.networks
        if "lpips" in networks:
            scores["lpips"] = networks["lpips"](image, target)
        if "id" in networks:
            scores["arcface_similarity"] = 1 - networks["id"](image, target)
        return scores

    def build_metrics(self) -> dict[str, Metric]:
        return {name: SampleMean() for name in METRICS}

    def fit_baseline(self, batches: Iterable[InversionBatch]) -> dict[str, Tensor]:
        total, count = torch.zeros(3, self.image_height, self.image_size, dtype=torch.float64), 0
        for batch in batches:
            total += self._target(batch._replace(seed=batch.seed.to(self.device))).sum(0).cpu()
            count += len(batch.name)
        return {"mean_image": (total / count).float()}

    def baseline(self, batch: InversionBatch) -> Reconstruction | None:
        mean = self.baseline_state.get("mean_image")
        if mean is None or mean.shape[1:] != (self.image_height, self.image_size):
            return None
        target = self._target(batch)
        return Reconstruction(mean.to(target).expand_as(target), target.new_empty(0), target)

    def preview(self, batch: InversionBatch, prediction: Reconstruction) -> dict[str, Tensor]:
        shown = range(min(len(batch.name), self.preview_samples))
        return {"reconstructions": stacked([side_by_side(prediction, index) for index in shown])}

    # Working with codes from Python. Each call takes a batch, or one item such as a saved .npy, and gives a batch.

    def _as_batch(self, values: Tensor | ArrayLike, ndim: int) -> Tensor:
        tensor = torch.as_tensor(values, dtype=torch.float32, device=self.device)
        return tensor[None] if tensor.ndim == ndim - 1 else tensor

    @torch.no_grad()
    def encode(self, images: Tensor | ArrayLike) -> Tensor:
        """Return the encoder's codes for images of `image_size`."""
        codes: Tensor = self.network(self._as_batch(images, 4))
        return codes

    def decode(self, codes: Tensor | ArrayLike, full_size: bool = False) -> Tensor:
        """Return the images of `codes`, not clamped. `full_size` skips the face pool."""
        return self._render(self._as_batch(codes, 3), pooled=self.face_pool and not full_size)

    def interpolate(self, first: Tensor | ArrayLike, second: Tensor | ArrayLike, steps: int = 8) -> Tensor:
        """Return `steps` codes on the line from one code to another, both ends included."""
        start, end = self._as_batch(first, 3), self._as_batch(second, 3)
        if len(start) != 1 or start.shape != end.shape:
            raise UserError(
                f"interpolate takes two single codes, not {tuple(start.shape)} and {tuple(end.shape)}."
            )
        return torch.lerp(start, end, torch.linspace(0, 1, steps, device=self.device)[:, None, None])

    def mix(self, codes: Tensor | ArrayLike, other: Tensor | ArrayLike, layers: Iterable[int]) -> Tensor:
        """Return `codes` with the styles of `layers` taken from `other`. Early ones set shape, late ones colour."""
        taken = torch.zeros(self.model.n_styles, 1, dtype=torch.bool, device=self.device)
        taken[list(layers)] = True
        return torch.where(taken, self._as_batch(other, 3), self._as_batch(codes, 3))

    def refine(self, images: Tensor | ArrayLike, codes: Tensor | ArrayLike, steps: int) -> Tensor:
        """Lower each image's own training loss by `steps` of Adam on its codes, and return the best ones met."""
        if not steps:
            return self._as_batch(codes, 3)
        with torch.inference_mode(False), torch.enable_grad():
            self._load_loss_networks()
            target, best = (
                self._as_batch(images, 4).detach().clone(),
                self._as_batch(codes, 3).detach().clone(),
            )
            wanted, lowest = self.objective.target_features(target), best.new_full((len(best),), torch.inf)
            trial = best.clone().requires_grad_()
            optimizer = torch.optim.Adam([trial], self.refine_lr)
            for step in range(steps + 1):
                terms = self.objective.terms(
                    self._render(trial), target, trial - self.generator.latent_avg, wanted
                )
                losses = torch.stack(list(terms.values())).sum(0)
                improved = losses.detach() < lowest
                best = torch.where(improved[:, None, None], trial.detach(), best)
                lowest = torch.where(improved, losses.detach(), lowest)
                if step < steps:
                    (trial.grad,) = torch.autograd.grad(losses.sum(), trial)
                    optimizer.step()
        return best

    # Predicting and exporting.

    def writer(self, folder: OutputFolder) -> Writer:
        return InversionWriter(folder)

    def forward(self, *tensors: Tensor) -> tuple[Tensor, Tensor]:
        codes = self.network(tensors[0])
        return self._render(codes, pooled=self.face_pool), codes

    def example_inputs(self, count: int) -> tuple[Tensor, ...]:
        return (torch.rand(count, 3, self.image_height, self.image_size) * 2 - 1,)

    def signature(self) -> Signature:
        return Signature(
            {"image": f"N x 3 x {self.image_height} x {self.image_size}, RGB in -1..1"},
            {
                "reconstruction": "N x 3 x H x W, RGB in about -1..1 (not clamped)",
                "codes": f"N x {self.model.n_styles} x {self.model.style_dim}, in W+",
            },
        )

    def embeddable(self) -> dict[str, dict[str, Tensor]]:
        return {"generator": self.generator.state_dict()}
