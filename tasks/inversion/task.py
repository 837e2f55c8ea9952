"""Trains an encoder E so that a frozen generator G reconstructs its input: G(E(x)) = x."""

import logging
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Annotated, Any, Literal, cast

import torch
from numpy.typing import ArrayLike
from pydantic import Field
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from taskzoo.core.adversarial import Adversary
from taskzoo.core.bounds import MAX_STEPS, Fraction, bounded
from taskzoo.core.data import AnyData
from taskzoo.core.outputs import OutputFolder, Writer
from taskzoo.core.pictures import stacked
from taskzoo.core.protocols import offers
from taskzoo.core.published import Signature
from taskzoo.core.task import Task
from taskzoo.core.tolerances import Limited
from taskzoo.core.trainable import total_loss
from taskzoo.datamodules.inversion import MAX_SIDE, InversionBatch, InversionInput, image_shape
from taskzoo.datamodules.inversion_codes import SavedCodes
from taskzoo.errors import UserError, check_at_least
from taskzoo.metrics.images import psnr, ssim
from taskzoo.models.outputs import shape_in_words
from taskzoo.models.style_encoder import pretrained as pretrained_encoders
from taskzoo.models.stylegan2 import StyleGAN2
from taskzoo.models.stylegan2 import pretrained as pretrained_generators
from taskzoo.models.stylegan2.directions import Direction
from taskzoo.tasks.inversion.baseline import CheapEncoders
from taskzoo.tasks.inversion.demo import check_demo_generator, write_demo_generator
from taskzoo.tasks.inversion.editing import Edit, Editor
from taskzoo.tasks.inversion.framing import warn_of_framing
from taskzoo.tasks.inversion.generator import Decoder, open_generator, refuse_as_weights
from taskzoo.tasks.inversion.idle import idle_arguments
from taskzoo.tasks.inversion.loss import InversionLoss
from taskzoo.tasks.inversion.passes import PassResult, all_passes, one_pass
from taskzoo.tasks.inversion.progression import Progression, active_styles
from taskzoo.tasks.inversion.protocol import Encoder, HasDeltas, Iterates, StatesInputSize
from taskzoo.tasks.inversion.refinement import refine_codes
from taskzoo.tasks.inversion.results import Extended, Reconstruction, Result, extended
from taskzoo.tasks.inversion.start import EncoderStart
from taskzoo.tasks.inversion.tuning import MOST_STEPS, ImageLoss, Tuning
from taskzoo.tasks.inversion.writer import InversionWriter, side_by_side

log = logging.getLogger(__name__)

#: From this side on, the generator's activations fill most of the memory, so earlier passes recompute them.
RECOMPUTED_SIDE = 128


class Inversion(Task[InversionBatch, Result]):
    """Encodes RGB images in -1..1 as the N x `n_styles` x `style_dim` codes of a frozen StyleGAN2.

    Args:
        model: Any module that meets `Encoder`.
        generator: The file of the StyleGAN2: a checkpoint or export of `task=gan`, or a published file.
        generator_hash: A run records its generator's hash here, and then refuses any other. None accepts any.
        image_size: The side at which images are encoded and compared. It is at most `model.input_size`.
        face_pool: Average reconstructions down to `image_size`. False predicts at the generator's own size.
        car_crop: Take images of 3:4, and cut off the black bars that a generator of cars draws.
        losses: The weights of `mse`, `lpips`, `id`, `moco`, `w_norm`, `delta` and `gan`; 0 turns a term off.
            For the last two, `auto` is 2e-4 and 0.1 with e4e's deltas, and otherwise 0.
        alexnet_file: torchvision's AlexNet, for LPIPS. None downloads it.
        lpips_file: The learned heads of LPIPS. None takes those that torchmetrics ships.
        arcface_file: `model_ir_se50.pth`, for the `id` loss and for `trunk_start=arcface`.
        moco_file: A MoCo checkpoint, for the `moco` loss. None downloads MoCo v2.
        start_from_average: A new encoder gives offsets from the generator's average code, and not whole codes.
        init: How a new encoder's convolutions are drawn. `none` keeps PyTorch's way.
        trunk_start: The weights that a new encoder's trunk starts from. `arcface` fits IR-SE-50, and `imagenet`
            fits ResNet-34.
        imagenet_file: torchvision's ResNet-34, for `trunk_start=imagenet`. None downloads it.
        refine_steps: Outside training, improve each image's codes by this many steps of Adam. Try 50.
        refine_lr: The learning rate of those steps.
        demo_generator: The demo's stand-in for `generator`: the `widths`, `style_dim` and `steps` of a tiny one
            that is fitted to the images. `auto` chooses those, or takes a bundled GAN for the bundled digits.
        progressive_start: The step at which e4e's first delta joins.
        progressive_every: The steps from one delta's joining to the next.
        discriminator_lr: The learning rate of the `gan` loss's discriminator.
        r1_weight: The gamma of that discriminator's R1 penalty, which is taken every 16th step.
        tune_steps: Outside training, tune a copy of the generator on each image for this many steps. The authors
            of pivotal tuning take 350.
        tune_lr: The learning rate of that tuning.
        tune_until_lpips: With the `lpips` loss, tuning stops once LPIPS is this low.
        tune_locality: The weight of the term that keeps the tuned copy's images of nearby codes as they were.
            Its authors take 0.1.
        edits: What `predict` does to the codes, by name. Each has `amounts` and a `file` or `method`, and may have
            a `component` and `layers`, as in `{age: {file: age.pt, amounts: [-3, 3]}}`.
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
        self.editor = Editor(edits)
        self.passes = model.passes if offers(model, Iterates) else None
        self.generator_file = generator
        self.generator_hash = generator_hash
        self.image_size = image_size
        self.face_pool = face_pool
        self.car_crop = car_crop
        self.image_height = image_shape(image_size, car_crop)[0]
        self.refine_steps = refine_steps
        self.refine_lr = refine_lr
        self._decoder: Decoder | None = None
        self._cheap_encoders: CheapEncoders | None = None

    # Building.

    def idle_arguments(self) -> dict[str, str]:
        return dict(idle_arguments(self))

    @classmethod
    def prepare(cls, args: Mapping[str, Any], data: AnyData, run_dir: Path) -> dict[str, Any]:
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
    def review(cls, args: Mapping[str, Any], data: AnyData) -> None:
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
        self.decoder.check_encoder(self.model, state)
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
            self.editor.find_directions(self.generator)
        if stage == "validate":
            trunk_key = self.encoder_start.trunk_key
            for network in self.objective.load_for_scoring(self.image_height, self.image_size, trunk_key):
                self.keep_frozen(network)

    @property
    def decoder(self) -> Decoder:
        """Loads the generator on first use."""
        if self._decoder is None:
            with torch.inference_mode(False):  # refinement differentiates through it
                generator = open_generator(self.generator_file, self.generator_hash)
                decoder = Decoder(generator, self.generator_file, self.image_size, self.car_crop)
                decoder.check_encoder(self.model, self.model.state_dict())
                self.keep_frozen(generator)
            self._decoder = decoder
        return self._decoder

    @property
    def generator(self) -> StyleGAN2:
        """The frozen StyleGAN2."""
        return self.decoder.generator

    def _load_loss_networks(self) -> None:
        for network in self.objective.load_weighted(self.image_height, self.image_size):
            self.keep_frozen(network)

    def initialise_model(self) -> None:
        self.encoder_start.apply(self.model, self.generator.latent_avg)

    def build_adversary(self) -> Adversary | None:
        weight = self.objective.adversarial_weight
        return self.progression.adversary(self.model, weight) if weight else None

    # Training.

    def _target(self, batch: InversionBatch) -> Tensor:
        """Return the batch's images, or draw them from the generator where the data has none."""
        # `loss` draws its noise from `batch.seed`. The target's must differ, as that of a photo would.
        return self.decoder.sample(batch.seed + 1) if batch.image is None else batch.image

    def _mean_terms(self, image: Tensor, target: Tensor, codes: Tensor | None = None) -> dict[str, Tensor]:
        terms = self.objective.terms(
            image, target, None if codes is None else codes - self.generator.latent_avg
        )
        return {name: term.mean() for name, term in terms.items()} | self.extra_terms(image, target)

    def set_phase(self, step: int) -> None:
        """Switch deltas on. Their count is a buffer on the device, so `loss` runs the same code at any count."""
        if self.has_deltas:
            self.progression.advance(cast(HasDeltas, self.model), step, self.generator.n_styles)

    def _draw_and_compare(
        self, codes: Tensor, target: Tensor, seeds: Tensor
    ) -> tuple[Tensor, dict[str, Tensor]]:
        image = self.decoder.render(codes, self.generator.draw_noise(seeds) if self.training else None)
        return image, self._mean_terms(image, target, codes)

    def loss(self, batch: InversionBatch) -> dict[str, Tensor]:
        """The sum over the encoder's passes. No gradient goes from one pass to the one before."""
        target = self._target(batch)
        passes = self.passes or 1
        sums: dict[str, Tensor] = {}
        drafts: list[PassResult] = []
        for index in range(passes):
            before = drafts[-1] if drafts else None
            codes = one_pass(self.network, self.decoder, target, before, iterates=self.passes is not None)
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

    # Predicting.

    def predict(self, batch: InversionBatch) -> Result:
        target = self._target(batch)
        codes, drafts = all_passes(self.network, self.decoder, target, self.passes)
        codes = self.refine(target, codes, self.refine_steps)
        tuned = []
        if self.tuning.steps:
            pairs = zip(self._tuning_targets(batch, target), codes, strict=True)
            tuned = [self.tune(image, pivot, self.tuning.steps) for image, pivot in pairs]
        image = self._decode_each(codes, tuned)
        if drafts or tuned:
            return Extended(image, codes, target, drafts, tuned)
        return Reconstruction(image, codes, target)

    def _tuning_targets(self, batch: InversionBatch | InversionInput, target: Tensor) -> Tensor:
        """Return the images at the size that is written, which without the face pool is the generator's."""
        if self.face_pool or not isinstance(batch, InversionInput) or batch.original is None:
            return target
        shape = image_shape(self.generator.size, self.car_crop)
        return functional.interpolate(batch.original, shape, mode="bilinear", antialias=True)

    def _decode_each(self, codes: Tensor, tuned: Sequence[StyleGAN2 | None]) -> Tensor:
        if not tuned:
            return self.decode(codes)
        return torch.cat([self.decode(each, generator=own) for each, own in zip(codes, tuned, strict=True)])

    def infer(self, batch: InversionBatch | SavedCodes) -> Result:
        result = self._from_codes(batch) if isinstance(batch, SavedCodes) else self.predict(batch)
        if not self.editor.edits:
            return result
        result = extended(result)
        self.editor.find_directions(self.generator)
        decode = partial(self._decode_each, tuned=result.tuned)
        return result._replace(edits=self.editor.apply(result.codes, decode))

    def limited_results(self, batch: InversionBatch | SavedCodes) -> list[Limited]:
        result = extended(self.infer(batch))
        edited = (step.image for steps in (result.edits or {}).values() for step in steps)
        return [Limited.image((image + 1) / 2) for image in (result.image, *edited)]

    def _from_codes(self, batch: SavedCodes) -> Extended:
        if self.tuning.steps or self.refine_steps:
            key = "tune_steps" if self.tuning.steps else "refine_steps"
            raise UserError(f"task.{key} needs images, but the input is codes. Set task.{key}=0.")
        codes = self.decoder.saved_codes(batch)
        tuned = [file and self.decoder.open_tuned(file) for file in batch.tuned_file or ()]
        image = self._decode_each(codes, tuned)
        return Extended(image, codes, image, tuned=tuned)

    def writer(self, folder: OutputFolder) -> Writer:
        return InversionWriter(folder)

    # Scoring.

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
            self._cheap_encoders = CheapEncoders(self.generator, self.decoder.render)
        target = self._target(batch)
        return super().baselines(batch) | {
            name: Reconstruction(self.decoder.render(codes), codes, target)
            for name, codes in self._cheap_encoders(target).items()
        }

    def preview(self, batch: InversionBatch, prediction: Result) -> dict[str, Tensor]:
        shown = range(min(len(batch.name), self.preview_samples))
        return {"reconstructions": stacked([side_by_side(prediction, index) for index in shown])}

    # From Python. Each method takes a batch, or one item such as a saved .npy, and gives a batch.

    def _as_batch(self, values: Tensor | ArrayLike, ndim: int) -> Tensor:
        tensor = torch.as_tensor(values, dtype=torch.float32, device=self.device)
        return tensor[None] if tensor.ndim == ndim - 1 else tensor

    @torch.no_grad()
    def encode(self, images: Tensor | ArrayLike) -> Tensor:
        """Return the encoder's codes for images of `image_size`."""
        return all_passes(self.network, self.decoder, self._as_batch(images, 4), self.passes)[0]

    def decode(
        self, codes: Tensor | ArrayLike, full_size: bool = False, generator: StyleGAN2 | None = None
    ) -> Tensor:
        """Return the images of `codes`, not clamped. `full_size` skips the face pool. `generator` is a tuned one."""
        drawing = self.generator if generator is None else generator
        return self.decoder.framed(drawing(self._as_batch(codes, 3)), pooled=self.face_pool and not full_size)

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

    def direction(
        self,
        file: str | Path | None = None,
        method: str | None = None,
        component: int = 0,
        layers: Iterable[int] | None = None,
    ) -> Direction:
        """Return a direction for `edit`. The arguments are those of an entry of `task.edits`."""
        edit = Edit((), file, method, component, None if layers is None else list(layers))
        return edit.direction("direction", self.generator)

    def edit(self, codes: Tensor | ArrayLike, direction: Direction, amount: float) -> Tensor:
        """Return `codes` moved along `direction`."""
        return direction.move(self._as_batch(codes, 3), amount)

    def refine(self, images: Tensor | ArrayLike, codes: Tensor | ArrayLike, steps: int) -> Tensor:
        """Lower each image's own training loss by `steps` of Adam on its codes, and return the best ones met."""
        if not steps:
            return self._as_batch(codes, 3)
        with torch.inference_mode(False), torch.enable_grad():
            self._load_loss_networks()
            target = self._as_batch(images, 4).detach().clone()
            wanted = self.objective.target_features(target)

            def losses_of(trial: Tensor) -> Tensor:
                image = self.decoder.render(trial)
                offsets = trial - self.generator.latent_avg
                terms = list(self.objective.terms(image, target, offsets, wanted).values())
                if self.extra_losses:  # each is a mean over its batch, so it gets one image at a time
                    pairs = zip(image.split(1), target.split(1), strict=True)
                    terms.append(torch.stack([total_loss(self.extra_terms(*pair)) for pair in pairs]))
                return torch.stack(terms).sum(0)

            return refine_codes(self._as_batch(codes, 3), losses_of, steps, self.refine_lr)

    def tune(self, image: Tensor | ArrayLike, codes: Tensor | ArrayLike, steps: int) -> StyleGAN2:
        """Return a copy of the generator that draws one image from its codes, after up to `steps` of Adam.

        The image has `image_size`, or the generator's own size.
        """
        with torch.inference_mode(False), torch.enable_grad():
            self._load_loss_networks()
            target = self._as_batch(image, 4).detach().clone()
            pivot = self._as_batch(codes, 3).detach().clone()
            pooled = target.shape[-1] != self.generator.size
            drawn = self.decoder.render(pivot, pooled=pooled)
            if len(pivot) != 1 or target.shape != drawn.shape:
                raise UserError(
                    f"tune takes one image of {shape_in_words(drawn.shape[1:])} and its codes, "
                    f"not {tuple(target.shape)} and {tuple(pivot.shape)}."
                )
            frame = partial(self.decoder.framed, pooled=pooled)
            loss = ImageLoss(frame, self._mean_terms, self.objective.weights.get("lpips", 0.0))
            return replace(self.tuning, steps=steps).run(self.generator, pivot, target, loss)

    # Exporting.

    def forward(self, *tensors: Tensor) -> tuple[Tensor, Tensor]:
        codes, _ = all_passes(self.network, self.decoder, tensors[0], self.passes)
        return self.decoder.render(codes, pooled=self.face_pool), codes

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
