"""Trains an encoder E so that a frozen generator G reconstructs its input: G(E(x)) = x."""

import logging
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, cast

import torch
from pydantic import Field
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from taskzoo.core.adversarial import Adversary
from taskzoo.core.bounds import MAX_STEPS, Fraction, bounded
from taskzoo.core.data import DataModule
from taskzoo.core.pictures import stacked
from taskzoo.core.protocols import offers
from taskzoo.core.published import Signature
from taskzoo.datamodules.inversion import MAX_SIDE, InversionBatch, car_rows
from taskzoo.errors import UserError, check_at_least
from taskzoo.metrics.images import psnr, ssim
from taskzoo.models.style_encoder import pretrained as pretrained_encoders
from taskzoo.models.stylegan2 import StyleGAN2
from taskzoo.models.stylegan2 import pretrained as pretrained_generators
from taskzoo.tasks.inversion.baseline import CheapEncoders
from taskzoo.tasks.inversion.codes import PassResult
from taskzoo.tasks.inversion.demo import write_demo_generator
from taskzoo.tasks.inversion.editing import parse_edits
from taskzoo.tasks.inversion.framing import warn_of_framing
from taskzoo.tasks.inversion.generator import check_demo_generator, open_generator, refuse_as_weights
from taskzoo.tasks.inversion.idle import idle_arguments
from taskzoo.tasks.inversion.loss import InversionLoss
from taskzoo.tasks.inversion.predicting import Predicting
from taskzoo.tasks.inversion.progression import Progression, active_styles
from taskzoo.tasks.inversion.protocol import Encoder, HasDeltas, Iterates, StatesInputSize
from taskzoo.tasks.inversion.results import Reconstruction, Result, extended
from taskzoo.tasks.inversion.start import EncoderStart
from taskzoo.tasks.inversion.tuning import MOST_STEPS, Tuning
from taskzoo.tasks.inversion.writer import side_by_side

log = logging.getLogger(__name__)

#: From this side on, the generator's activations fill most of the memory, so earlier passes recompute them.
RECOMPUTED_SIDE = 128


class Inversion(Predicting):
    """Encodes RGB images in -1..1 as the N x `n_styles` x `style_dim` codes of a frozen StyleGAN2.

    Args:
        model: Any module that meets `Encoder`.
        generator: The file that holds the StyleGAN2.
        generator_hash: The hash that its weights must have. A run records it; None accepts any.
        image_size: The side at which images are encoded and compared.
        face_pool: Whether predictions are averaged down to `image_size`, or keep the generator's size.
        car_crop: Whether images are 3:4, so that the black bars of a car generator are cut off.
        losses: The weights of `mse`, `lpips`, `id`, `moco`, `w_norm`, `delta` and `gan`. None is `mse` alone.
            For the last two, "auto" is e4e's weight if the model has deltas, and otherwise 0.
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
            data if `generator` is None. "auto" is a bundled GAN for the bundled digits, and otherwise the usual fit.
        progressive_start, progressive_every: The step at which a model's first delta joins, and those between two.
        discriminator_lr, r1_weight: The rate and the gradient penalty of the `gan` loss's discriminator.
        tune_steps, tune_lr: Outside training, the steps of Adam that a copy of the generator takes for each image.
        tune_until_lpips: The LPIPS at which that tuning stops early.
        tune_locality: The weight of the term that keeps the copy as it was for other codes.
        edits: What `predict` does to the codes, by name. Each has the fields of `Edit`.
        **shared: The arguments of every task, such as `ema_decay`.
    """

    model_protocol = Encoder
    batch_type = InversionBatch
    training_only = (
        "init",
        "trunk_start",
        "imagenet_file",
        "progressive_start",
        "progressive_every",
        "discriminator_lr",
        "r1_weight",
    )
    lead_metric = "mse"
    higher_is_better = ("psnr", "ssim", "arcface_similarity")
    weight_readers = (pretrained_encoders.recognise, refuse_as_weights)
    inherited = ("generator", "generator_hash", "image_size", "car_crop", "start_from_average")
    carried = ("face_pool",)
    sources = ("generator",)
    baseline_name = "mean image"
    baseline_samples = 512
    preview_titles = ("reconstructions",)

    @bounded("task")
    def __init__(
        self,
        model: nn.Module,
        *,
        generator: str | Path | None = None,
        generator_hash: str | None = None,
        image_size: Annotated[int, Field(ge=1, le=MAX_SIDE)] = 256,
        face_pool: bool = True,
        car_crop: bool = False,
        losses: Mapping[str, float | Literal["auto"] | None] | None = None,
        alexnet_file: str | Path | None = None,
        lpips_file: str | Path | None = None,
        arcface_file: str | Path | None = None,
        moco_file: str | Path | None = None,
        start_from_average: bool = True,
        init: Literal["none", "normal", "xavier", "xavier_uniform", "kaiming", "orthogonal"] = "none",
        trunk_start: Literal["random", "arcface", "imagenet"] = "random",
        imagenet_file: str | Path | None = None,
        refine_steps: Annotated[int, Field(ge=0, le=MOST_STEPS)] = 0,
        refine_lr: Annotated[float, Field(ge=0, le=10_000)] = 0.02,
        demo_generator: Mapping[str, Any] | Literal["auto"] | None = None,
        progressive_start: Annotated[int, Field(ge=0, le=MAX_STEPS)] = 20_000,
        progressive_every: Annotated[int, Field(ge=1, le=MAX_STEPS)] = 2000,
        discriminator_lr: Annotated[float, Field(ge=1e-12, le=1)] = 2e-5,
        r1_weight: Annotated[float, Field(ge=0, le=10_000)] = 10.0,
        tune_steps: int = 0,
        tune_lr: float = 3e-4,
        tune_until_lpips: Fraction = 0.06,
        tune_locality: Annotated[float, Field(ge=0, le=1000)] = 0.0,
        edits: Mapping[str, Any] | None = None,
        **shared: Any,
    ) -> None:
        super().__init__(model, **shared)
        if refine_steps:
            check_at_least("task.refine_lr", refine_lr, 1e-8)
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
        self.has_deltas = offers(model, HasDeltas)
        self.objective = InversionLoss(losses, files, bool(self.extra_losses), self.has_deltas)
        self.progression = Progression(progressive_start, progressive_every, discriminator_lr, r1_weight)
        self.tuning = Tuning(tune_steps, tune_lr, tune_until_lpips, tune_locality)
        self.edits = parse_edits(edits)
        self.passes = model.passes if offers(model, Iterates) else None
        self.generator_file = generator
        self.generator_hash = generator_hash
        self.image_size = image_size
        self.face_pool = face_pool
        self.car_crop = car_crop
        self.image_height = len(range(image_size)[car_rows(image_size)]) if car_crop else image_size
        self.refine_steps = refine_steps
        self.refine_lr = refine_lr
        self._cheap_encoders: CheapEncoders | None = None

    # Building.

    def idle_arguments(self) -> dict[str, str]:
        return dict(idle_arguments(self))

    @classmethod
    def prepare(cls, args: Mapping[str, Any], data: DataModule[Any, Any], run_dir: Path) -> dict[str, Any]:
        file = args.get("generator")
        if not file and args.get("demo_generator"):
            check_demo_generator(args["demo_generator"])
            file = write_demo_generator(args["demo_generator"], data, run_dir)
        generator = open_generator(file, args.get("generator_hash"))
        return {
            "generator": str(file),
            "generator_hash": pretrained_generators.hash_generator(generator),
            "n_styles": generator.n_styles,
            "style_dim": generator.style_dim,
        }

    @classmethod
    def review(cls, args: Mapping[str, Any], data: DataModule[Any, Any]) -> None:
        if args.get("generator") and data.root is not None:
            generator = open_generator(args["generator"], args.get("generator_hash"))
            warn_of_framing(generator, data, bool(args.get("car_crop")))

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

    def load_frozen(self, stage: str) -> None:
        side = self.generator.size
        if stage != "predict" and not self.face_pool and side != self.image_size:
            raise UserError(
                f"task.face_pool=false leaves reconstructions at {side} px, so they cannot be compared with "
                f"images of task.image_size={self.image_size}. Set task.face_pool=true, or task.image_size={side}."
            )
        if stage == "fit" or self.refine_steps or self.tuning.steps:
            self._load_loss_networks()
        if stage == "predict":
            self._find_directions()
        if stage == "validate":
            trunk_key = self.encoder_start.trunk_key
            for network in self.objective.load_for_scoring(self.image_height, self.image_size, trunk_key):
                self.keep_frozen(network)

    def initialise_model(self) -> None:
        self.encoder_start.apply(self.model, self.generator.latent_avg)

    def build_adversary(self) -> Adversary | None:
        weight = self.objective.adversarial_weight
        return self.progression.adversary(self.model, weight) if weight else None

    # Training and scoring.

    def set_phase(self, step: int) -> None:
        """Switch deltas on. Their count is a buffer on the device, so `loss` runs the same code at any count."""
        if self.has_deltas:
            self.progression.advance(cast(HasDeltas, self.model), step, self.generator.n_styles)

    def _draw_and_compare(
        self, codes: Tensor, target: Tensor, seeds: Tensor
    ) -> tuple[Tensor, dict[str, Tensor]]:
        image = self._render(codes, self.generator.draw_noise(seeds) if self.training else None)
        return image, self._mean_terms(image, target, codes)

    def loss(self, batch: InversionBatch) -> dict[str, Tensor]:
        """The sum over the encoder's passes. No gradient goes from one pass to the one before."""
        target = self._target(batch)
        passes = self.passes or 1
        sums: dict[str, Tensor] = {}
        drafts: list[PassResult] = []
        for index in range(passes):
            codes = self._pass(target, drafts[-1] if drafts else None)
            arguments = (codes, target, batch.seed + 2 * index)  # generated targets use odd offsets
            if index < passes - 1 and self.generator.size >= RECOMPUTED_SIDE:
                # Only a user's loss could draw random numbers, and a recording may not rewind them.
                image, terms = checkpoint(
                    self._draw_and_compare,
                    *arguments,
                    use_reentrant=False,
                    preserve_rng_state=bool(self.extra_losses),
                )
            else:
                image, terms = self._draw_and_compare(*arguments)
            sums = {name: sums[name] + term for name, term in terms.items()} if sums else terms
            drafts.append(PassResult(codes, image))
        return sums | self._discriminator_terms(drafts, batch.seed)

    def _discriminator_terms(self, drafts: list[PassResult], seeds: Tensor) -> dict[str, Tensor]:
        """The encoder's term covers the active styles of all passes. The discriminator trains on one of the first."""
        if self.adversary is None or not self.training:
            return {}
        count = cast(HasDeltas, self.model).active_deltas + 1 if self.has_deltas else self.generator.n_styles
        styles = [active_styles(draft.codes, count, seeds) for draft in drafts]
        real = self.generator.draw_codes(seeds - 1)[:, 0]
        terms = self.adversarial_terms(torch.cat(styles).flatten(0, 1), real, shown=styles[0][:, 0])
        return {name: len(drafts) * term for name, term in terms.items()}

    def validation_loss(self, batch: InversionBatch, prediction: Result) -> dict[str, Tensor]:
        return self._mean_terms(prediction.image, prediction.target, prediction.codes)

    def sample_scores(self, batch: InversionBatch, prediction: Result) -> dict[str, Tensor]:
        image = prediction.image.clamp(-1, 1)  # as the writer would save it
        target = prediction.target
        scores = {
            "mse": (image.double() - target).square().mean((1, 2, 3)),
            "psnr": psnr(image, target, peak=2.0),
            "ssim": ssim((image + 1) / 2, (target + 1) / 2),
        }
        for number, draft in enumerate(extended(prediction).drafts, 1):
            scores[f"mse_pass_{number}"] = (draft.clamp(-1, 1).double() - target).square().mean((1, 2, 3))
        networks = self.objective.networks
        if "lpips" in networks:
            scores[str(networks["lpips"].score_name)] = networks["lpips"](image, target)
        if "id" in networks:
            scores["arcface_similarity"] = 1 - networks["id"](image, target)
        return scores

    def metric_definitions(self) -> dict[str, str]:
        left_out = self.objective.left_out
        return {"loss": f"without {', '.join(left_out)}"} if left_out else {}

    def fit_baseline(self, batches: Iterable[InversionBatch]) -> dict[str, Tensor]:
        total = torch.zeros(3, self.image_height, self.image_size, dtype=torch.float64)
        count = 0
        for batch in batches:
            total += self._target(batch._replace(seed=batch.seed.to(self.device))).sum(0).cpu()
            count += len(batch.name)
        return {"mean_image": (total / count).float()}

    def has_fitted_baseline(self) -> bool:
        mean = self.baseline_state.get("mean_image")
        return mean is not None and mean.shape[1:] == (self.image_height, self.image_size)

    def baseline(self, batch: InversionBatch) -> Reconstruction | None:
        if not self.has_fitted_baseline():
            return None
        target = self._target(batch)
        mean = self.baseline_state["mean_image"].to(target)
        return Reconstruction(mean.expand_as(target), codes=target.new_empty(0), target=target)

    def baselines(self, batch: InversionBatch) -> dict[str, Result]:
        if self._cheap_encoders is None or self._cheap_encoders.codes.device != self.device:
            self._cheap_encoders = CheapEncoders(self.generator, self._render)
        target = self._target(batch)
        return super().baselines(batch) | {
            name: Reconstruction(self._render(codes), codes, target)
            for name, codes in self._cheap_encoders(target).items()
        }

    def preview(self, batch: InversionBatch, prediction: Result) -> dict[str, Tensor]:
        shown = range(min(len(batch.name), self.preview_samples))
        return {"reconstructions": stacked([side_by_side(prediction, index) for index in shown])}

    # Exporting.

    def forward(self, *tensors: Tensor) -> tuple[Tensor, Tensor]:
        codes, _ = self._all_passes(tensors[0])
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
        return {"generator": pretrained_generators.stored_tensors(self.generator)}
