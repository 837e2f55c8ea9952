"""The diffusion task: DDPM, EDM or rectified flow, on pixels or latents, with or without a condition."""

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
from taskzoo.core.outputs import OutputFolder, Writer
from taskzoo.core.published import Signature
from taskzoo.core.seeds import derive_seed
from taskzoo.core.step.loop import datamodule_of
from taskzoo.core.task import Task
from taskzoo.core.tolerances import Limited
from taskzoo.datamodules.diffusion import DiffusionData
from taskzoo.datamodules.diffusion.batch import DiffusionBatch, Request
from taskzoo.datamodules.diffusion.module import MAX_COUNT
from taskzoo.datamodules.diffusion.pairs import TargetDepth
from taskzoo.datamodules.pairs.degradations import MAX_SCALE
from taskzoo.errors import UserError, check_at_least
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
from taskzoo.tasks.diffusion.ensembles import Ensemble
from taskzoo.tasks.diffusion.extras import check_extras
from taskzoo.tasks.diffusion.idle import idle_arguments
from taskzoo.tasks.diffusion.model_checks import call_model, choose_shape, run_model, size_multiple
from taskzoo.tasks.diffusion.pairs import GivenImage
from taskzoo.tasks.diffusion.pipeline import Pipeline
from taskzoo.tasks.diffusion.process import DDPM, MAX_TIMESTEPS, Level, make_process
from taskzoo.tasks.diffusion.protocol import Denoiser
from taskzoo.tasks.diffusion.sampling import Sampler
from taskzoo.tasks.diffusion.scores import Denoising, score, squared_error
from taskzoo.tasks.diffusion.spaces import Latents, Pixels, describe_autoencoder, open_autoencoder
from taskzoo.tasks.diffusion.text import MAX_TOKENS, Text, describe_encoder
from taskzoo.tasks.diffusion.writer import Generated

log = logging.getLogger(__name__)

MAX_SNR = 10**6
OF_PROCESS = ("noise_draw", "shift", "clip")
OF_CONDITION = ("condition", "scale", "condition_channels", "target_depth", "max_tokens")


class Diffusion(Task[DiffusionBatch, Denoising]):
    """DDPM, EDM or rectified flow, on pixels or on latents.

    Args:
        model: any module that meets `Denoiser`.
        image_size: a side or [height, width], in pixels. Images are scaled and cropped to it; pairs are only cropped.
        channels: 1 for grey or 3 for colour. None is grey if every image is.
        process: how noise is added, and what the network learns to give.
        schedule: how the noise of `ddpm` grows: `linear`, `scaled_linear`, `cosine`, or a list with each step's beta.
        timesteps: the number of steps in the schedule of `ddpm`.
        beta_range: the first and last beta of the linear schedules. None is 0.1 and 20, over `timesteps`.
        prediction: what the network gives under `ddpm`.
        noise_draw: [mean, deviation] of ln(sigma) in training. `auto` is [-1.2, 1.2] for `edm` and [0, 1] for `flow`,
            which also takes `uniform`.
        sigma_data: the data's standard deviation, for `edm`. None is 0.5 for pixels and 1 for latents.
        min_snr: the cap of min-SNR loss weighting, such as 5. None weighs all noise levels alike.
        losses: the weights of `denoising`, the squared error, and of `repa`, the alignment with DINOv2's features,
            for which its authors use 0.5.
        repa_encoder: the DINOv2 for `repa`, as a folder or `hf:owner/name`. None is that of `dinov2_root`.
        repa_block: the block that `repa` aligns, counted from 1. None is a third of the way, and 8 at most.
        autoencoder: a diffusers autoencoder, as a folder or `hf:owner/name`, whose latents are denoised.
        autoencoder_hash, text_encoder_hash: recorded by the run, which refuses any other network. None accepts one.
        conditional: give the network each image's class, which is its subfolder.
        classes: the classes' names, in the order of their labels. None reads them off the data.
        condition: give the network each image's partner or its caption, in place of a class.
        label_dropout: the share of samples that are trained without their condition, which guidance needs.
        scale: how many times longer a target's side is than that of its image condition.
        condition_channels: 1 for a grey image condition or 3 for colour. None takes the data's.
        target_depth: the type of targets that show another quantity than their conditions. None reads it off the data.
        samples_per_input: how many samples are drawn for each image condition, in `predict` and for the scores.
        text_encoder: a text encoder of transformers, as a folder or `hf:owner/name`. None is T5-small.
        max_tokens: longer captions and prompts are cut.
        prompts: what `predict` and the previews draw.
        sampler: DPM-Solver++ (2M), Euler's or Heun's method, DDIM or DDPM. Each works with every process.
        sampling_steps: the steps to a sample. None is 20 for `dpmpp_2m`, 50 for `euler` and `ddim`, 18 for `heun`,
            which runs the network twice a step, and `timesteps` for `ddpm`.
        spacing: how the sampler's steps are spread under the `ddpm` process: `uniform`, `quadratic` or `karras`.
            `auto` suits the sampler.
        shift: for `flow`. Above 1, sampling spends more of its steps at high noise.
        eta: how much fresh noise `ddim` adds, where 1 is as much as `ddpm`.
        variance: that of the `ddpm` sampler's fresh noise. `large` is behind the paper's FID, and needs all the steps.
        clip: keep each estimate of the image within range. Latents are never clipped.
        guidance: the scale of classifier-free guidance. Above 1, samples follow their condition more and vary less.
        class_name: the class to draw. None takes the classes in turn.
        preview_count: how many samples each validation shows.
        strength: the share of the steps that `predict` runs on a given image. None is 0.6, or 1 with a mask.
        mask_file: an image that is white where given images are repainted, or a folder with one for each.
        repaints: how often each step is taken with a mask. More of them fit the hole to its surroundings.
        metrics: the distances between real and generated images to score, as one name or a list.
        metric_samples: how many images to generate for them. None is one for each real image.
        inception_file: the Inception weights for `fid` and `kid`. None downloads them.
        dinov2_root: the folder of DINOv2-small, for `fd_dinov2`. None downloads it.
        config_file: a JSON file of andreasfloros/diffusion, to configure a run or to read a checkpoint of theirs.
        **shared: the arguments of every task, such as `ema_decay`.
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
    preview_samples = 1  # `preview` is asked once, and `preview_count` says how much it shows
    previews_show_samples = False
    preview_titles = ("samples", "trajectory")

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
        self.condition: Condition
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

    @property
    def image_shape(self) -> tuple[int, int, int]:
        """The channels, height and width of what the network denoises: an image, or its latent."""
        return self.space.shape

    @property
    def classes(self) -> list[str]:
        return list(self.condition.classes)

    @property
    def pipeline(self) -> Pipeline:
        """It is made anew each time, since `network` is the EMA outside training."""
        guided = partial(self.condition.guided, self.network)
        return Pipeline(guided, self.sampler, self.editing, self.space, self.device, self.global_rank == 0)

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
        loss = squared_error(output, target, weight).mean()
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
            return self.pipeline.generate(seeds, {name: each[rows] for name, each in given.items()})

        if drawn := self.condition.ensemble(self.pipeline, batch):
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
        if plain := self.condition.baseline_scores(batch, self.baseline_state["mean"]):
            return {name: Denoising(scores) for name, scores in plain.items()}
        clean, _ = self.space.clean_and_noise(batch)
        denoisers = answers(self.baseline_state, batch.label if self.classes else None, clean.device)
        return {name: score(answer, self.process, batch, clean) for name, answer in denoisers.items()}

    def baseline(self, batch: DiffusionBatch) -> Denoising | None:
        return self.baselines(batch).get(self.baseline_name)

    def preview(self, batch: DiffusionBatch, prediction: Denoising) -> dict[str, Tensor]:
        if not self.preview_count:
            return {}
        return self.condition.preview(self.pipeline, batch, prediction.drawn, self.preview_count)

    # Sampling.

    @torch.no_grad()
    def sample(
        self,
        count: int = 16,
        seed: int = 0,
        class_name: str | int | None = None,
        batch_size: int = 64,
        prompts: Sequence[str] | str = (),
    ) -> Tensor:
        """Return the images that `predict` writes for this `count` and `seed`: N x C x H x W in 0..1.

        `prompts` take turns, until each has `count` images.
        """
        check_at_least("count", count)
        asked = as_list(prompts) if class_name is None else [str(class_name)]
        if prompts and self.condition.noun != "prompt":
            raise UserError("prompts need a model that is trained with task.condition=text.")
        count *= len(asked or self.condition.chosen) or 1
        parts = []
        for start in range(0, count, batch_size):
            numbers = range(count)[start : start + batch_size]
            seeds = [derive_seed(seed, "predict", number) for number in numbers]
            words = self.condition.words_for(numbers, asked)
            parts.append(self.pipeline.generate(seeds, self.condition.encode(words, self.device)))
        return (torch.cat(parts) + 1) / 2

    def infer(self, batch: Request) -> Generated | Ensemble:
        return self.condition.infer(self.pipeline, batch)

    def limited_results(self, batch: Request) -> list[Limited]:
        drawn = self.infer(batch)
        return [Limited.image(drawn.samples.flatten(0, 1) if isinstance(drawn, Ensemble) else drawn.image)]

    def writer(self, folder: OutputFolder) -> Writer:
        return self.condition.writer(folder)

    # Exporting and importing.

    def forward(self, *tensors: Tensor) -> Any:
        noisy, time, *others = tensors
        given = dict(zip(self.condition.meanings(), others, strict=False))
        return call_model(self.network, noisy, time, given)

    def example_inputs(self, count: int) -> tuple[Tensor, ...]:
        time = torch.as_tensor(self.process.training_level(torch.rand(count)).time).flatten()
        given = self.condition.example(count, self.image_shape[1:])
        return torch.randn(count, *self.image_shape), time, *given.values()

    def signature(self) -> Signature:
        inputs = {
            "noisy": f"B x C x H x W: {self.process.noisy_meaning}, where x is {self.space.meaning}",
            "time": f"B, float32: {self.process.time_meaning}",
            **self.condition.meanings(),
        }
        return Signature(inputs, {self.process.output_name: "B x C x H x W"}, size_multiple(self.model))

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
        check_extras(args)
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
