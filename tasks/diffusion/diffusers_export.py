"""Writes a model as a diffusers pipeline, or as its parts where no stock pipeline would sample it rightly."""

import copy
import json
import logging
import math
from collections import deque
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from taskzoo.core.protocols import require
from taskzoo.errors import UserError, import_extra
from taskzoo.models.adapters.diffusers_dit import CLASS_TABLE
from taskzoo.models.adapters.diffusers_schedulers import PREDICTIONS, SCHEDULES
from taskzoo.tasks.diffusion.process import DDPM, EDM, RHO, SIGMA_MAX, SIGMA_MIN, RectifiedFlow
from taskzoo.tasks.diffusion.protocol import ConvertsToDiffusers
from taskzoo.tasks.diffusion.sampling import Sampler
from taskzoo.tasks.diffusion.spaces import Latents

if TYPE_CHECKING:
    from taskzoo.tasks.diffusion.task import Diffusion

log = logging.getLogger(__name__)

#: The label that DiTPipeline gives for no class, whatever the network has.
DIT_NO_CLASS = 1000
CHECK_STEPS = 3
CHECK_GUIDANCE = 2.0
#: The largest difference allowed in a sample in 0..1: half an 8-bit level.
TOLERANCE = 2e-3


def export_to_diffusers(task: "Diffusion", folder: Path) -> dict[str, Any]:
    """Fill `folder`, and sample from what was written. Return what diffusers' own files have no place for."""
    export = _Export(task)
    export.write(folder)
    _forget_sources(folder)
    difference = export.difference(folder)
    if not difference <= TOLERANCE:
        raise UserError(
            f"diffusers' samples differ from ours by {difference:.2g}, above {TOLERANCE:g}, so nothing was written. "
            "Export to .safetensors instead."
        )
    if export.obstacle:
        log.warning(
            "No stock pipeline can sample this model, because %s. So these are its parts, without a "
            "model_index.json: %s. docs/tasks/diffusion.md has the loop that samples them.",
            export.obstacle,
            ", ".join(f"{name}/ ({type(part).__name__})" for name, part in export.parts.items()),
        )
    else:
        log.info(
            "DiffusionPipeline.from_pretrained loads it as a %s.",
            "DiTPipeline" if export.is_dit else "DDPMPipeline",
        )
    log.info(
        "Sampled through diffusers for %d steps, it agrees with taskzoo to %.1e.", export.steps, difference
    )
    return {
        "classes": task.classes,
        "label_dropout": task.condition.dropout,
        "time_scale": export.time_scale,
        "uses_latent_statistics": isinstance(task.space, Latents) and task.space.autoencoder.has_statistics,
        **task.condition.notes,
    }


def _forget_sources(folder: Path) -> None:
    """In each config, diffusers notes the folder that the part was once read from."""
    for file in folder.rglob("*.json"):
        config = json.loads(file.read_bytes())
        if config.pop("_name_or_path", None):
            file.write_text(json.dumps(config, indent=2) + "\n", encoding="utf-8")


class _Export:
    def __init__(self, task: "Diffusion") -> None:
        self.diffusers = import_extra("diffusers", "diffusers", "format=diffusers")
        self.diffusers.utils.logging.disable_progress_bar()
        self.task = task
        #: Any image condition, for the check.
        self.image = task.condition.example(1, task.image_shape[1:]) if task.condition.channels else {}
        self.steps = min(CHECK_STEPS, task.process.timesteps)
        model = require(task.network, ConvertsToDiffusers, "format=diffusers")
        network, scale = model.to_diffusers(task.image_shape[1:])
        #: The network's time divided by the scheduler's.
        self.time_scale = scale * 1000 / task.process.timesteps if isinstance(task.process, DDPM) else scale
        self.is_dit = isinstance(network, self.diffusers.DiTTransformer2DModel)
        self.obstacle = self._obstacle()
        if self.is_dit and not self.obstacle:
            network = _with_padded_labels(network)
        self.role = "transformer" if self.is_dit else "unet"
        self.parts: dict[str, Any] = {self.role: network.eval(), "scheduler": self._scheduler()}
        if isinstance(task.space, Latents):
            self.parts["vae"] = task.space.autoencoder.network

    def _obstacle(self) -> str | None:
        """Say why neither DDPMPipeline nor DiTPipeline is right."""
        task = self.task
        autoencoder = task.space.autoencoder if isinstance(task.space, Latents) else None
        reasons = {
            "none takes an image beside the noise": bool(task.condition.channels),
            "they do not scale EDM's start and input": isinstance(task.process, EDM),
            f"its network takes {self.time_scale:g} times the timestep": not math.isclose(self.time_scale, 1),
        }
        if self.is_dit:
            reasons |= {
                "DiTPipeline cannot run a flow scheduler": isinstance(task.process, RectifiedFlow),
                "DiTPipeline needs an autoencoder": autoencoder is None,
                "DiTPipeline does not shift latents": bool(
                    autoencoder and (autoencoder.shift or autoencoder.has_statistics)
                ),
                f"DiTPipeline takes class {DIT_NO_CLASS} for none": len(task.classes) > DIT_NO_CLASS,
            }
        else:
            reasons |= {
                "DDPMPipeline passes no labels": bool(task.classes),
                "DDPMPipeline has no autoencoder": autoencoder is not None,
            }
        return " and ".join(reason for reason, applies in reasons.items() if applies) or None

    def _scheduler(self) -> Any:
        process = self.task.process
        if isinstance(process, EDM):
            return self.diffusers.EDMEulerScheduler(SIGMA_MIN, SIGMA_MAX, process.sigma_data, rho=float(RHO))
        if isinstance(process, RectifiedFlow):
            return self.diffusers.FlowMatchEulerDiscreteScheduler(shift=process.shift)
        assert isinstance(process, DDPM)
        settings: dict[str, Any] = {
            "num_train_timesteps": process.timesteps,
            "prediction_type": {ours: name for name, ours in PREDICTIONS.items()}[process.output_name],
            "clip_sample": self.task.sampler.clip,
        }
        if isinstance(process.schedule, str):
            settings["beta_schedule"] = {ours: name for name, ours in SCHEDULES.items()}[process.schedule]
        else:
            settings["trained_betas"] = process.betas.tolist()
        if process.schedule in ("linear", "scaled_linear"):
            settings |= {"beta_start": float(process.betas[0]), "beta_end": float(process.betas[-1])}
        # DiTPipeline gives its scheduler no generator for fresh noise.
        if isinstance(self.task.space, Latents):
            return self.diffusers.DDIMScheduler(**settings)
        variance = "fixed_large" if self.task.sampler.large_variance else "fixed_small"
        return self.diffusers.DDPMScheduler(**settings, variance_type=variance)

    def write(self, folder: Path) -> None:
        if self.obstacle:
            for name, part in self.parts.items():
                part.save_pretrained(folder / name)
        elif self.is_dit:
            pipeline = self.diffusers.DiTPipeline(**self.parts)
            pipeline.register_to_config(
                id2label={str(index): name for index, name in enumerate(self.task.classes)}
            )
            pipeline.save_pretrained(folder)
        else:
            self.diffusers.DDPMPipeline(**self.parts).save_pretrained(folder)

    @torch.no_grad()
    def difference(self, folder: Path) -> float:
        """Return the largest gap between a sample from the files and ours, from the same noise and on their grid."""
        theirs, scheduler = self._sample_parts(folder) if self.obstacle else self._sample_pipeline(folder)
        task = self.task
        is_ddpm = isinstance(task.process, DDPM)
        if isinstance(scheduler, self.diffusers.DDPMScheduler):
            variance = scheduler.config.variance_type.removeprefix("fixed_")
            sampler = Sampler(task.process, "ddpm", variance=variance, clip=task.sampler.clip)
        else:
            sampler = Sampler(task.process, "euler", clip=False)
        sampler.times = (scheduler.timesteps if is_ddpm else scheduler.sigmas[:-1]).tolist()
        is_guided = task.classes and not self.obstacle
        condition = copy.copy(task.condition)
        condition.guidance = CHECK_GUIDANCE if is_guided else 1.0
        given = self.image or condition.encode(task.classes[:1], torch.device("cpu"))
        pipeline = replace(task.pipeline, guided=partial(condition.guided, task.network))
        denoise = partial(pipeline.denoise, given=given)
        generator = _generator()
        states = sampler.trajectory(denoise, lambda: torch.randn(1, *task.image_shape, generator=generator))
        ours = task.space.decode(deque(states, maxlen=1)[0].clean).clamp(-1, 1)
        return float(((ours + 1) / 2 - theirs).abs().max())

    def _sample_pipeline(self, folder: Path) -> tuple[Tensor, Any]:
        pipeline = self.diffusers.DiffusionPipeline.from_pretrained(folder, low_cpu_mem_usage=False)
        pipeline.set_progress_bar_config(disable=True)
        asked = {"class_labels": [0], "guidance_scale": CHECK_GUIDANCE} if self.is_dit else {}
        output = pipeline(**asked, generator=_generator(), num_inference_steps=self.steps, output_type="np")
        return torch.from_numpy(output.images).permute(0, 3, 1, 2), pipeline.scheduler

    def _sample_parts(self, folder: Path) -> tuple[Tensor, Any]:
        """The loop of the manual."""
        network, scheduler, *autoencoder = (
            type(part).from_pretrained(folder / name, low_cpu_mem_usage=False)
            for name, part in self.parts.items()
        )
        generator = _generator()
        labels = torch.tensor([0]) if self.task.classes or self.is_dit else None
        scheduler.set_timesteps(self.steps)
        sample = torch.randn(1, *self.task.image_shape, generator=generator) * getattr(
            scheduler, "init_noise_sigma", 1
        )
        for time in scheduler.timesteps:
            given = (
                scheduler.scale_model_input(sample, time)
                if hasattr(scheduler, "scale_model_input")
                else sample
            )
            output = network(
                torch.cat([given, *self.image.values()], 1), self.time_scale * time[None], labels
            ).sample
            sample = scheduler.step(output, time, sample, generator=generator).prev_sample
        for vae in autoencoder:
            mean = torch.tensor(vae.config.get("latents_mean") or vae.config.get("shift_factor") or 0.0)
            std = torch.tensor(vae.config.get("latents_std") or 1.0)
            sample = vae.decode(
                sample * std.view(-1, 1, 1) / vae.config.scaling_factor + mean.view(-1, 1, 1)
            ).sample
        return (sample.clamp(-1, 1) + 1) / 2, scheduler


def _with_padded_labels(network: Any) -> Any:
    """Return a DiT in which every label after the classes means no class, up to the one that DiTPipeline gives."""
    rows = torch.arange(DIT_NO_CLASS + 1).clamp(max=network.config.num_embeds_ada_norm)
    padded = type(network).from_config(network.config, num_embeds_ada_norm=DIT_NO_CLASS)
    state = network.state_dict()
    padded.load_state_dict(
        {key: state[key][rows] if key.endswith(CLASS_TABLE) else state[key] for key in state}
    )
    return padded


def _generator() -> torch.Generator:
    return torch.Generator().manual_seed(0)
