"""The diffusion task: its settings, training and validation. `generative` has the sampling."""

import logging
import math
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal

import torch
from pydantic import Field
from torch import Tensor, nn
from torchmetrics import Metric

from taskzoo.core.bounds import BelowOne, Depth, FloatOrInfinity, Texts, Width, as_list, bounded
from taskzoo.core.data import AnyData
from taskzoo.core.step.loop import datamodule_of
from taskzoo.datamodules.diffusion import DiffusionData
from taskzoo.datamodules.diffusion.batch import DiffusionBatch
from taskzoo.datamodules.diffusion.module import MAX_COUNT
from taskzoo.datamodules.diffusion.pairs import TargetDepth
from taskzoo.datamodules.pairs.degradations import MAX_SCALE
from taskzoo.errors import UserError
from taskzoo.losses.weighted_sum import WeightedSum
from taskzoo.metrics.distances import DistanceName, Distances
from taskzoo.metrics.images import SampleMean
from taskzoo.models.adapters import diffusers_pipelines
from taskzoo.models.denoisers import ConditionChannels
from taskzoo.models.unet import pretrained
from taskzoo.tasks.diffusion.alignment import Alignment
from taskzoo.tasks.diffusion.baseline import PER_PIXEL, answers, are_whole, fit_statistics
from taskzoo.tasks.diffusion.conditions import Classes, Condition
from taskzoo.tasks.diffusion.diffusers_export import export_to_diffusers
from taskzoo.tasks.diffusion.editing import Editing
from taskzoo.tasks.diffusion.generative import Generative
from taskzoo.tasks.diffusion.idle import idle_arguments
from taskzoo.tasks.diffusion.model_checks import choose_shape, run_model
from taskzoo.tasks.diffusion.pairs import GivenImage
from taskzoo.tasks.diffusion.process import DDPM, MAX_TIMESTEPS, Level, make_process
from taskzoo.tasks.diffusion.protocol import Denoiser
from taskzoo.tasks.diffusion.sampling import Sampler
from taskzoo.tasks.diffusion.scores import Denoising, score
from taskzoo.tasks.diffusion.spaces import Latents, Pixels, describe_autoencoder, open_autoencoder
from taskzoo.tasks.diffusion.text import MAX_TOKENS, Text, describe_encoder

log = logging.getLogger(__name__)

MAX_SNR = 10**6
OF_PROCESS = ("noise_draw", "shift", "clip")
OF_CONDITION = ("condition", "scale", "condition_channels", "target_depth", "max_tokens")


class Diffusion(Generative):
    """DDPM, EDM or rectified flow, on pixels or on latents.

    Args:
        model: Any module that meets `Denoiser`.
        image_size: A side, or the height and the width.
        channels: 1 for grey or 3 for colour. None takes the model's. With an autoencoder, the latents'.
        schedule: How ddpm's noise grows: linear, scaled_linear, cosine, or a list with the beta of each step.
        timesteps: T, the number of steps in the schedule.
        beta_range: The first and last beta of the linear schedules. None is 0.1 / T and 20 / T.
        prediction: What ddpm's model is trained to give: noise, v or image.
        min_snr: The cap of min-SNR loss weighting, such as 5. None weighs all steps alike.
        conditional: Whether the model is given each image's class.
        classes: The names of the classes, in the order of their labels.
        label_dropout: The share of samples that are trained without their class, which guidance needs.
        sampler: dpmpp_2m, euler, heun, ddim or ddpm.
        sampling_steps: The steps to a sample. None is 20, 50, 18, 50 and T for those five.
        spacing: How ddpm's steps are spread: uniform, quadratic or karras. auto suits the sampler.
        eta: How much fresh noise ddim adds, where 1 is as much as ddpm.
        variance: The variance of ddpm's fresh noise: small or large.
        clip: Whether each estimate of the image is kept within -1..1. Latents never are.
        guidance: The scale of classifier-free guidance. Above 1, samples follow their class more closely.
        class_name: The class to sample. None takes the classes in turn.
        preview_count: How many samples each validation shows.
        metrics: The distances to score: any of fid, kid and fd_dinov2.
        metric_samples: How many images to generate for them. None is one for each real image.
        inception_file: The Inception weights for fid and kid. None downloads them.
        dinov2_root: The folder of DINOv2-small, for fd_dinov2. None downloads it.
        config_file: A JSON file of the original script, which `settings` and `recognise` read.
        losses: The weights of `denoising`, the squared error (1), and of `repa`, the alignment with DINOv2 (0).
        process: ddpm, edm or flow.
        noise_draw: For edm and flow, the mean and deviation of ln(sigma) in training. flow also takes uniform.
        sigma_data: The data's standard deviation, for edm. None is 0.5 for pixels and 1 for latents.
        shift: For flow. Above 1, sampling spends more of its steps at high noise.
        autoencoder: A diffusers autoencoder, as a folder or `hf:owner/name`, whose latents are denoised.
        autoencoder_hash: What a run records of it, so that no other one is taken by mistake.
        strength: The share of the steps run on a given image. None is 0.6, or 1 with a mask.
        mask_file: An image that is white where given images are repainted, or a folder with one for each.
        repaints: How often each step is taken with a mask. More of them fit the hole to its surroundings.
        condition: image or text gives the model each image's partner or caption, in place of any class.
        scale: How many times longer a side is than that of its image condition.
        condition_channels: 1 for a grey condition or 3 for colour. None takes the data's.
        target_depth: The type of targets that are another thing than their conditions, and so not in their counts.
        samples_per_input: How many samples are drawn for each image condition, in `predict` and for the scores.
        text_encoder: A text encoder of transformers, as a folder or `hf:owner/name`. None is T5-small.
        text_encoder_hash: What a run records of it, so that no other one is taken by mistake.
        max_tokens: Longer captions and prompts are cut.
        prompts: What `predict` and the previews draw.
        repa_encoder: The DINOv2 for `repa`, as a folder or `hf:owner/name`. None is that of `dinov2_root`.
        repa_block: The block that `repa` aligns, counted from 1. None is a third of the way, and 8 at most.
        **shared: The arguments of every task, such as `ema_decay`.
    """

    model_protocol = Denoiser
    batch_type = DiffusionBatch
    weight_readers = (diffusers_pipelines.recognise, pretrained.recognise)
    inherited = (
        *("image_size", "channels", "conditional", "autoencoder", "autoencoder_hash"),
        *("process", "schedule", "timesteps", "beta_range", "prediction", "sigma_data"),
    )
    carried = (*OF_PROCESS, *OF_CONDITION, "text_encoder", "text_encoder_hash")
    belongs_with: ClassVar[dict[str, tuple[str, ...]]] = {
        "process": OF_PROCESS,
        "text_encoder": ("text_encoder_hash",),
    }
    fixed_on_resume = ("classes", *OF_CONDITION, "repa_block")
    training_only = ("repa_encoder", "repa_block")
    higher_is_better = ("psnr*", "ssim*")
    baseline_name = PER_PIXEL
    baseline_samples = 2000
    settings_argument = "config_file"
    folder_formats = ("diffusers",)

    @bounded("task")
    def __init__(
        self,
        model: nn.Module,
        *,
        image_size: int | Sequence[int] = 32,
        channels: Width | None = None,
        schedule: str | Sequence[float] = "linear",
        timesteps: Annotated[int, Field(ge=1, le=MAX_TIMESTEPS)] = 1000,
        beta_range: Sequence[float] | None = None,
        prediction: Literal["noise", "v", "image"] = "noise",
        min_snr: FloatOrInfinity | None = None,
        conditional: bool = False,
        classes: Sequence[str | int] | None = None,
        label_dropout: BelowOne = 0.1,
        sampler: Literal["dpmpp_2m", "euler", "heun", "ddim", "ddpm"] = "dpmpp_2m",
        sampling_steps: int | None = None,
        spacing: str = "auto",
        eta: Annotated[float, Field(ge=0, le=10)] = 0.0,
        variance: Literal["small", "large"] = "small",
        clip: bool = True,
        guidance: Annotated[float, Field(ge=0, le=1000)] = 1.0,
        class_name: str | int | None = None,
        preview_count: Annotated[int, Field(ge=0, le=4096)] = 16,
        metrics: Sequence[DistanceName] | DistanceName = (),
        metric_samples: Annotated[int, Field(ge=2, le=MAX_COUNT)] | None = None,
        inception_file: str | Path | None = None,
        dinov2_root: str | Path | None = None,
        config_file: str | Path | None = None,
        losses: Mapping[str, float | None] | None = None,
        process: Literal["ddpm", "edm", "flow"] = "ddpm",
        noise_draw: Sequence[float] | str = "auto",
        sigma_data: Annotated[float, Field(ge=0.001, le=1000)] | None = None,
        shift: Annotated[float, Field(ge=0.01, le=100)] = 1.0,
        autoencoder: str | Path | None = None,
        autoencoder_hash: str | None = None,
        strength: Annotated[float, Field(gt=0, le=1)] | None = None,
        mask_file: str | Path | None = None,
        repaints: Annotated[int, Field(ge=1, le=100)] = 5,
        condition: Literal["image", "text"] | None = None,
        text_encoder: str | Path | None = None,
        text_encoder_hash: str | None = None,
        max_tokens: Annotated[int, Field(ge=4, le=4096)] = MAX_TOKENS,
        prompts: Texts = (),
        repa_encoder: str | Path | None = None,
        repa_block: Depth | None = None,
        scale: Annotated[int, Field(ge=1, le=MAX_SCALE)] = 1,
        condition_channels: ConditionChannels | None = None,
        target_depth: TargetDepth | None = None,
        samples_per_input: Annotated[int, Field(ge=1, le=1024)] = 4,
        **shared: Any,
    ) -> None:
        super().__init__(model, **shared)
        if autoencoder_hash and not autoencoder:
            raise UserError(
                "These weights work on the latents of an autoencoder. Name it with task.autoencoder=DIR."
            )
        self.autoencoder = autoencoder
        self.autoencoder_hash = autoencoder_hash
        self._shape_at_stride = partial(choose_shape, channels=channels, image_size=image_size)
        self._space = None if autoencoder else Pixels(self._shape_at_stride(model))
        self.weighted = WeightedSum(
            {"denoising": 1, **(losses or {})}, ("denoising", "repa"), bool(self.extra_losses)
        )
        self.alignment: Alignment | None = None
        #: The projector of `repa`, which only training has.
        self.auxiliary: nn.Module | None = None
        if "repa" in self.weighted.weights:
            if len(self.weighted.weights) == 1 and not self.extra_losses:
                raise UserError("task.losses.repa alone teaches no denoising. Set task.losses.denoising=1.")
            self.alignment = Alignment(model, repa_encoder or dinov2_root, repa_block)
        if min_snr not in (None, math.inf) and not 0 < (min_snr or 0) <= MAX_SNR:
            raise UserError(
                f"task.min_snr={min_snr} must be above 0 and at most {MAX_SNR:,}, such as 5, or null."
            )
        self.min_snr = min_snr
        if sigma_data is None:
            sigma_data = 1.0 if autoencoder else 0.5
        ddpm = DDPM(schedule, timesteps, beta_range, prediction)
        self.process = self.keep_frozen(make_process(process, ddpm, sigma_data, noise_draw, shift))
        self.clip = clip
        clip = clip and not autoencoder
        self.sampler = Sampler(self.process, sampler, sampling_steps, spacing, eta, variance, clip)
        self.editing = Editing(strength, mask_file is not None, repaints)
        self.preview_count = preview_count
        chosen = [] if class_name is None else [str(class_name)]
        if condition == "text":
            self.condition = Text(
                text_encoder, text_encoder_hash, max_tokens, label_dropout, guidance, as_list(prompts)
            )
        elif condition == "image":
            if autoencoder:
                raise UserError("task.condition=image works on pixels. Leave task.autoencoder out.")
            self.condition = GivenImage(
                condition_channels or 0, scale, target_depth, samples_per_input, label_dropout, guidance
            )
        elif conditional:
            self.condition = Classes(classes or (), label_dropout, guidance, chosen)
        else:
            self.condition = Condition(0, guidance, chosen)
        self.condition.check(model)
        if chosen and not condition:  # a wrong name stops the command now
            self.condition.encode(chosen, torch.device("cpu"))
        self.distances = Distances(metrics, metric_samples, inception_file, dinov2_root)

    def idle_arguments(self) -> dict[str, str]:
        return dict(idle_arguments(self, is_predicting="predict" in self.network_set.stages_loaded))

    @property
    def space(self) -> Pixels:
        """The autoencoder is read when this is first needed."""
        if self._space is None:
            assert self.autoencoder is not None
            autoencoder = self.keep_frozen(open_autoencoder(self.autoencoder, self.autoencoder_hash))
            self._space = Latents(self._shape_at_stride(self.model, stride=autoencoder.stride), autoencoder)
        return self._space

    def load_frozen(self, stage: str) -> None:
        self._space = self.space  # now, so that a wrong autoencoder stops the command before any work
        self.condition.load()
        if stage == "fit" and self.alignment:
            self.keep_frozen(self.alignment.load_teacher(self.image_shape))
            self.auxiliary = self.alignment.new_projector().to(self.device)
        if stage == "validate":
            for network in self.distances.load():
                self.keep_frozen(network)

    def setup(self, stage: str) -> None:
        data = datamodule_of(self)
        if stage != "predict" and isinstance(data, DiffusionData):
            device = self.trainer.strategy.root_device
            if isinstance(self.space, Latents):
                data.use_latents(self.space.autoencoder.to(device).encode, self.space.autoencoder.hash)
            self.condition.supply(data, device)
            if stage == "fit" and self.alignment:
                self.load_for("fit")
                self.alignment.supply(data, device)
        super().setup(stage)

    # Training.

    def loss(self, batch: DiffusionBatch) -> dict[str, Tensor]:
        """The network sees z = a x + b n, and is asked for p x + q n. Each process has its own a, b, p and q."""
        x, n = self.space.clean_and_noise(batch)
        level = self.process.training_level(batch.time)
        z = level.a * x + level.b * n
        target = level.p * x + level.q * n
        given = self.condition.in_training(batch)
        if not (self.alignment and self.auxiliary):
            return self._terms(run_model(self.network, z, level, given), target, level)
        hidden: list[Tensor] = []
        terms = self._terms(run_model(self.network, z, level, given, hidden=hidden), target, level)
        return terms | self.weighted({"repa": self.alignment.loss(self.auxiliary, hidden, batch)})

    def _terms(self, output: Tensor, target: Tensor, level: Level) -> dict[str, Tensor]:
        weight = 1.0 if self.min_snr is None else level.min_snr_weight(self.min_snr)
        loss = (weight * (output - target).square().mean((1, 2, 3), keepdim=True)).mean()
        return self.weighted({"denoising": loss}) | self.extra_terms(output, target)

    def as_in_a_run(self, batch: DiffusionBatch) -> DiffusionBatch:
        latent, noise = self.space.clean_and_noise(batch)
        return self.condition.as_supplied(batch._replace(latent=latent, noise=noise))

    # Validation.

    def predict(self, batch: DiffusionBatch) -> Denoising:
        clean, _ = self.space.clean_and_noise(batch)
        given = self.condition.of(batch)
        scored = score(partial(run_model, self.network, given=given), self.process, batch, clean, self._terms)

        def generate(seeds: Sequence[int], rows: Any) -> Tensor:
            return self.generate(seeds, {name: each[rows] for name, each in given.items()})

        if isinstance(self.condition, GivenImage):
            drawn = self.condition.draw(self, batch.condition, batch.seed.tolist(), len(clean))
            scored = scored._replace(scores=scored.scores | drawn.scores(clean), drawn=drawn)
        return scored._replace(
            generated=self.distances.samples_for(batch, torch.arange(len(clean)), generate)
        )

    def validation_loss(self, batch: DiffusionBatch, prediction: Denoising) -> dict[str, Tensor]:
        assert prediction.terms is not None
        return prediction.terms

    def build_metrics(self) -> dict[str, Metric]:
        names = ("loss", "image_error", *self.condition.scores)
        return {**{name: SampleMean() for name in names}, **self.distances.metrics()}

    @classmethod
    def lead_metric_for(cls, args: Mapping[str, Any]) -> str:
        return "crps" if args.get("condition") == "image" else cls.lead_metric

    def metric_definitions(self) -> dict[str, str]:
        # Training records none: a resumed run would read a new definition as a change in its scores.
        is_training = "fit" in self.network_set.stages_loaded
        return {} if is_training else {**self.distances.definitions(), **self.condition.definitions}

    def update_metrics(
        self, metrics: Mapping[str, Metric], batch: DiffusionBatch, prediction: Denoising
    ) -> None:
        super().update_metrics(metrics, batch, prediction)
        if self.distances.names and prediction.terms is not None:  # the baseline generates nothing
            self.distances.update(metrics, self.space.as_decoded(batch.image), batch.seed.tolist(), real=True)
            for images, seeds in prediction.generated:
                self.distances.update(metrics, images, seeds, real=False)

    def sample_scores(self, batch: DiffusionBatch, prediction: Denoising) -> dict[str, Tensor]:
        return prediction.scores

    def fit_baseline(self, batches: Iterable[DiffusionBatch]) -> dict[str, Tensor]:
        if self.autoencoder and datamodule_of(self) is None:
            return {}  # `setup` asks again, when the latents are cached
        labelled = ((self.space.clean_and_noise(batch)[0], batch.label) for batch in batches)
        return fit_statistics(labelled, len(self.classes))

    def has_fitted_baseline(self) -> bool:
        return are_whole(self.baseline_state, self.image_shape, len(self.classes))

    def baselines(self, batch: DiffusionBatch) -> dict[str, Denoising]:
        if not self.baseline_state or self.baseline_state["mean"].shape != self.image_shape:
            return {}
        if isinstance(self.condition, GivenImage):
            plain = self.condition.plain_scores(batch, self.baseline_state["mean"])
            return {name: Denoising(scores) for name, scores in plain.items()}
        clean, _ = self.space.clean_and_noise(batch)
        denoisers = answers(self.baseline_state, batch.label if self.classes else None, clean.device)
        return {name: score(answer, self.process, batch, clean) for name, answer in denoisers.items()}

    def baseline(self, batch: DiffusionBatch) -> Denoising | None:
        return self.baselines(batch).get(self.baseline_name)

    # Exporting and importing.

    def export_folder(self, folder_format: str, folder: Path) -> dict[str, Any]:
        return export_to_diffusers(self, folder)

    def embeddable(self) -> dict[str, dict[str, Tensor]]:
        networks = self.condition.embeddable()
        if isinstance(self.space, Latents):
            networks["autoencoder"] = self.space.autoencoder.as_tensors()
        return networks

    @classmethod
    def settings(cls, args: Mapping[str, Any]) -> dict[str, Any]:
        return pretrained.read_settings(args["config_file"]) if args.get("config_file") else {}

    @classmethod
    def prepare(cls, args: Mapping[str, Any], data: AnyData, run_dir: Path) -> dict[str, Any]:
        return describe_autoencoder(args) | describe_encoder(args)

    @classmethod
    def stand_ins(cls, args: Mapping[str, Any], folder: Path) -> dict[str, Any]:
        # The recipe is for colour, but the stand-in digits are grey.
        return {"channels": args.get("channels") or 3}

    def adapt_weights(self, state: dict[str, Tensor], args: Mapping[str, Any]) -> dict[str, Tensor]:
        if (earlier := args.get("process", "ddpm")) != self.process.name:
            log.warning(
                "The weights were trained for %s, and must relearn for %s.", earlier, self.process.name
            )
        return self.condition.adapt(self.model, state, args)
