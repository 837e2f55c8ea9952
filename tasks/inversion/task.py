"""Trains an encoder E so that a frozen generator G reconstructs its input: G(E(x)) = x."""

import logging
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from numpy.typing import ArrayLike
from torch import Tensor, nn

from taskzoo.core.data import DataModule
from taskzoo.core.outputs import OutputFolder, Writer
from taskzoo.core.pictures import stacked
from taskzoo.core.protocols import offers
from taskzoo.core.published import Imported, Signature
from taskzoo.core.task import Task
from taskzoo.core.trainable import total_loss
from taskzoo.datamodules.inversion import InversionBatch, car_rows
from taskzoo.errors import UserError, check_within
from taskzoo.io.tensor_files import WeightsFile
from taskzoo.metrics.images import psnr, ssim
from taskzoo.models.outputs import shape_in_words, wrong_output
from taskzoo.models.style_encoder import pretrained as pretrained_encoders
from taskzoo.models.stylegan2 import StyleGAN2
from taskzoo.models.stylegan2 import pretrained as pretrained_generators
from taskzoo.tasks.inversion.demo import DEMO_FILE, fit_demo_generator
from taskzoo.tasks.inversion.generator import (
    LARGEST_SIDE,
    check_demo_generator,
    check_match,
    open_generator,
    pool,
)
from taskzoo.tasks.inversion.objective import Objective
from taskzoo.tasks.inversion.protocol import Encoder, StatesCodeShape, StatesInputSize
from taskzoo.tasks.inversion.refinement import check_refinement, refine_codes
from taskzoo.tasks.inversion.start import EncoderStart
from taskzoo.tasks.inversion.writer import InversionWriter, Reconstruction, side_by_side

log = logging.getLogger(__name__)


class Inversion(Task[InversionBatch, Reconstruction]):
    """Encodes RGB images in -1..1 as the N x `n_styles` x `style_dim` codes of a frozen StyleGAN2.

    Args:
        model: Any module that meets `Encoder`.
        generator: The file that holds the StyleGAN2.
        generator_hash: The hash that its weights must have. A run records it; None accepts any.
        image_size: The side at which images are encoded and compared.
        face_pool: Whether predictions are averaged down to `image_size`, or keep the generator's size.
        car_crop: Whether images are 3:4, so that the black bars of a car generator are cut off.
        losses: The weights of `mse`, `lpips`, `id`, `moco` and `w_norm`. None is `mse` alone.
        alexnet_file: torchvision's AlexNet, for LPIPS. None downloads it.
        lpips_file: The learned heads of LPIPS. None takes those that torchmetrics ships.
        arcface_file: `model_ir_se50.pth`, for the `id` loss and for `trunk_start="arcface"`.
        moco_file: A MoCo checkpoint, for the `moco` loss. None downloads MoCo v2.
        start_from_average: Whether a new encoder gives offsets from the generator's average code.
        init: How a new encoder's weights are drawn: normal, xavier, xavier_uniform, kaiming or orthogonal.
            "none" keeps the model's own.
        trunk_start: The weights that a new encoder's trunk starts from: random, arcface or imagenet.
        imagenet_file: torchvision's ResNet-34, for `trunk_start="imagenet"`. None downloads it.
        refine_steps: The steps of Adam that each image's codes take outside training.
        refine_lr: The learning rate of those steps.
        demo_generator: The `widths`, `style_dim` and `steps` of the tiny generator that `prepare` fits to the
            data if `generator` is None.
        **shared: The arguments of every task, such as `ema_decay`.
    """

    model_protocol = Encoder
    batch_type = InversionBatch
    lead_metric = "mse"
    higher_is_better = ("psnr", "ssim", "arcface_similarity")
    inherited = ("generator", "generator_hash", "image_size", "car_crop", "start_from_average")
    sources = ("generator",)
    baseline_name = "mean image"
    baseline_samples = 512
    preview_titles = ("reconstructions",)

    def __init__(
        self,
        model: nn.Module,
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
        demo_generator: Mapping[str, Any] | None = None,
        **shared: Any,
    ) -> None:
        super().__init__(model, **shared)
        check_within("task.image_size", image_size, 1, LARGEST_SIDE)
        check_refinement(refine_steps, refine_lr)
        check_demo_generator(demo_generator)
        if offers(model, StatesInputSize) and image_size > model.input_size:
            raise UserError(
                f"task.image_size={image_size} is more than this encoder takes: its heads are built for at most "
                f"{model.input_size} px. Lower it, or train a new encoder with model.input_size={image_size}."
            )
        files = {
            "alexnet_file": alexnet_file,
            "lpips_file": lpips_file,
            "arcface_file": arcface_file,
            "moco_file": moco_file,
            "imagenet_file": imagenet_file,
        }
        self.encoder_start = EncoderStart(model, init, trunk_start, start_from_average, files)
        self.objective = Objective(losses, files, has_extra_losses=bool(self.extra_losses))
        self.generator_file = generator
        self.generator_hash = generator_hash
        self.image_size = image_size
        self.face_pool = face_pool
        self.car_crop = car_crop
        self.image_height = len(range(image_size)[car_rows(image_size)]) if car_crop else image_size
        self.refine_steps = refine_steps
        self.refine_lr = refine_lr
        self._generator: StyleGAN2 | None = None

    # Building.

    @classmethod
    def recognise(cls, file: WeightsFile, args: Mapping[str, Any]) -> Imported | None:
        return pretrained_encoders.recognise(file) or pretrained_generators.recognise(file)

    @classmethod
    def prepare(cls, args: Mapping[str, Any], data: DataModule[Any, Any], run_dir: Path) -> dict[str, Any]:
        file = args.get("generator")
        if not file and args.get("demo_generator"):
            check_demo_generator(args["demo_generator"])
            file = run_dir / DEMO_FILE
            images = torch.cat([batch.image for batch in data.plain_training_batches(2048)])
            fit_demo_generator(images, file, **args["demo_generator"])
        generator = open_generator(file, args.get("generator_hash"))
        return {
            "generator": str(file),
            "generator_hash": pretrained_generators.hash_generator(generator),
            "n_styles": generator.n_styles,
            "style_dim": generator.style_dim,
        }

    @classmethod
    def stand_ins(cls, args: Mapping[str, Any], folder: Path) -> dict[str, Any]:
        if args.get("generator"):
            return {}
        log.info("No task.generator was given, so one of 1024 px with random weights stands in.")
        file = folder / "stand_in.pt"
        torch.save({"g_ema": StyleGAN2().state_dict()}, file)
        return {"generator": str(file)}

    def adapt_weights(self, state: dict[str, Tensor], args: Mapping[str, Any]) -> dict[str, Tensor]:
        self._check_match(state, self.generator)
        return state

    def _check_match(self, state: Mapping[str, Tensor], generator: StyleGAN2) -> None:
        if offers(self.model, StatesCodeShape) and (shape := self.model.code_shape(state)) is not None:
            check_match(shape, generator, self.generator_file)

    @property
    def generator(self) -> StyleGAN2:
        """The frozen StyleGAN2, loaded on first use."""
        return self._load_generator() if self._generator is None else self._generator

    def _load_generator(self) -> StyleGAN2:
        with torch.inference_mode(False):  # refinement differentiates through it
            generator = open_generator(self.generator_file, self.generator_hash)
            self._check_match(self.model.state_dict(), generator)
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
            trunk_key = self.encoder_start.trunk_key
            for network in self.objective.load_for_scoring(self.image_height, self.image_size, trunk_key):
                self.keep_frozen(network)

    def _load_loss_networks(self) -> None:
        for network in self.objective.load_weighted(self.image_height, self.image_size):
            self.keep_frozen(network)

    def initialise_model(self) -> None:
        self.encoder_start.apply(self.model, self.generator.latent_avg)

    # Training and scoring.

    def _codes(self, image: Tensor) -> Tensor:
        """Return the encoder's codes in float32, or say what is wrong with its output."""
        codes = self.network(image)
        wanted = (image.shape[0], self.generator.n_styles, self.generator.style_dim)
        if not isinstance(codes, Tensor) or codes.shape != wanted:
            meaning = f"N x n_styles x style_dim of task.generator={self.generator_file}"
            raise wrong_output(self.network, codes, f"W+ codes of {shape_in_words(wanted)} ({meaning})")
        return codes.float()

    def _render(self, codes: Tensor, noise: Sequence[Tensor] | None = None, pooled: bool = True) -> Tensor:
        image: Tensor = self.generator(codes, noise)
        image = pool(image, self.image_size) if pooled else image
        return image[:, :, car_rows(image.shape[2])] if self.car_crop else image

    @torch.no_grad()
    def _target(self, batch: InversionBatch) -> Tensor:
        """Return the batch's images, or draw them from the generator where the data has none."""
        if batch.image.numel():
            return batch.image
        # `loss` draws its noise from `batch.seed`. The target's must differ, as that of a photo would.
        seeds = batch.seed + 1
        return self._render(self.generator.draw_codes(seeds), self.generator.draw_noise(seeds)).clamp(-1, 1)

    def _mean_terms(self, image: Tensor, codes: Tensor, target: Tensor) -> dict[str, Tensor]:
        terms = self.objective.terms(image, target, codes - self.generator.latent_avg)
        return {name: term.mean() for name, term in terms.items()} | self.extra_terms(image, target)

    def loss(self, batch: InversionBatch) -> dict[str, Tensor]:
        target = self._target(batch)
        codes = self._codes(target)
        noise = self.generator.draw_noise(batch.seed) if self.training else None
        return self._mean_terms(self._render(codes, noise), codes, target)

    def predict(self, batch: InversionBatch) -> Reconstruction:
        target = self._target(batch)
        codes = self.refine(target, self._codes(target), self.refine_steps)
        return Reconstruction(self._render(codes, pooled=self.face_pool), codes, target)

    def validation_loss(self, batch: InversionBatch, prediction: Reconstruction) -> dict[str, Tensor]:
        return self._mean_terms(prediction.image, prediction.codes, prediction.target)

    def sample_scores(self, batch: InversionBatch, prediction: Reconstruction) -> dict[str, Tensor]:
        image = prediction.image.clamp(-1, 1)  # as the writer would save it
        target = prediction.target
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

    def fit_baseline(self, batches: Iterable[InversionBatch]) -> dict[str, Tensor]:
        total = torch.zeros(3, self.image_height, self.image_size, dtype=torch.float64)
        count = 0
        for batch in batches:
            total += self._target(batch._replace(seed=batch.seed.to(self.device))).sum(0).cpu()
            count += len(batch.name)
        return {"mean_image": (total / count).float()}

    def baseline(self, batch: InversionBatch) -> Reconstruction | None:
        mean = self.baseline_state.get("mean_image")
        if mean is None or mean.shape[1:] != (self.image_height, self.image_size):
            return None
        target = self._target(batch)
        return Reconstruction(mean.to(target).expand_as(target), codes=target.new_empty(0), target=target)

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
        start = self._as_batch(first, 3)
        end = self._as_batch(second, 3)
        if len(start) != 1 or start.shape != end.shape:
            raise UserError(
                f"interpolate takes two single codes, not {tuple(start.shape)} and {tuple(end.shape)}."
            )
        return torch.lerp(start, end, torch.linspace(0, 1, steps, device=self.device)[:, None, None])

    def mix(self, codes: Tensor | ArrayLike, other: Tensor | ArrayLike, layers: Iterable[int]) -> Tensor:
        """Return `codes` with the styles of `layers` taken from `other`. Early ones set shape, late ones colour."""
        codes = self._as_batch(codes, 3)
        taken = torch.zeros(codes.shape[1], 1, dtype=torch.bool, device=self.device)
        taken[list(layers)] = True
        return torch.where(taken, self._as_batch(other, 3), codes)

    def refine(self, images: Tensor | ArrayLike, codes: Tensor | ArrayLike, steps: int) -> Tensor:
        """Lower each image's own training loss by `steps` of Adam on its codes, and return the best ones met."""
        if not steps:
            return self._as_batch(codes, 3)
        with torch.inference_mode(False), torch.enable_grad():
            self._load_loss_networks()
            target = self._as_batch(images, 4).detach().clone()
            wanted = self.objective.target_features(target)

            def losses_of(trial: Tensor) -> Tensor:
                image = self._render(trial)
                offsets = trial - self.generator.latent_avg
                terms = list(self.objective.terms(image, target, offsets, wanted).values())
                if self.extra_losses:  # each is a mean over its batch, so it gets one image at a time
                    pairs = zip(image.split(1), target.split(1), strict=True)
                    terms.append(torch.stack([total_loss(self.extra_terms(*pair)) for pair in pairs]))
                return torch.stack(terms).sum(0)

            return refine_codes(self._as_batch(codes, 3), losses_of, steps, self.refine_lr)

    # Predicting and exporting.

    def writer(self, folder: OutputFolder) -> Writer:
        return InversionWriter(folder)

    def forward(self, *tensors: Tensor) -> tuple[Tensor, Tensor]:
        codes = self._codes(tensors[0])
        return self._render(codes, pooled=self.face_pool), codes

    def example_inputs(self, count: int) -> tuple[Tensor, ...]:
        return (torch.rand(count, 3, self.image_height, self.image_size) * 2 - 1,)

    def signature(self) -> Signature:
        return Signature(
            {"image": f"N x 3 x {self.image_height} x {self.image_size}, RGB in -1..1"},
            {
                "reconstruction": "N x 3 x H x W, RGB in about -1..1 (not clamped)",
                "codes": f"N x {self.generator.n_styles} x {self.generator.style_dim}, in W+",
            },
        )

    def embeddable(self) -> dict[str, dict[str, Tensor]]:
        return {"generator": self.generator.state_dict()}
