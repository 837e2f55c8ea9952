"""The task's arguments that have no effect under its other ones."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from taskzoo.tasks.diffusion.text import Text

if TYPE_CHECKING:
    from taskzoo.tasks.diffusion.task import Diffusion

OF_PROCESS = {"ddpm": ("schedule", "timesteps", "beta_range", "prediction"), "edm": ("sigma_data",)}


def idle_arguments(task: "Diffusion", is_predicting: bool) -> Iterator[tuple[str, str]]:
    """Yield each with its cause. Those that the constructor refuses, such as `eta` without ddim, are not here."""
    for process, names in OF_PROCESS.items():
        if process != task.process.name:
            for name in names:
                yield (
                    name,
                    f"It is for task.process={process}, and this is {task.process.name}. Leave it out.",
                )
    if "denoising" not in task.weighted.weights:
        yield "min_snr", "It weighs task.losses.denoising, which is 0. Leave it out."
    if task.autoencoder:
        yield "channels", "They are those of the autoencoder's latents. Leave it out."
        if task.clip:
            yield "clip", "Latents are never clipped. Leave it out."
    if isinstance(task.condition, Text):
        for name in ("conditional", "classes", "class_name"):
            yield (
                name,
                "The model follows text, and has no classes. Leave it out, or set task.condition=null.",
            )
    else:
        for name in ("text_encoder", "text_encoder_hash", "max_tokens", "prompts"):
            yield (
                name,
                "The model follows no text. Train with task.condition=text model=dit, or leave it out.",
            )
    if not task.alignment:
        for name in ("repa_encoder", "repa_block"):
            yield name, "Add task.losses.repa=0.5, or leave it out."
    if not (task.classes or task.condition.noun):
        yield "classes", "The model has no classes. Train with task.conditional=true, or leave it out."
    if not task.condition.meanings():
        yield (
            "label_dropout",
            "The model has no condition. Train with task.conditional=true, or leave it out.",
        )
    if not is_predicting:
        for name in ("strength", "mask_file", "repaints"):
            yield name, "It is for predict with input=. Leave it out here."
    elif not task.editing.is_masked:
        yield "repaints", "It is for inpainting. Add task.mask_file, or leave it out."
    teaches = task.alignment and task.alignment.source == task.distances.dinov2_root
    yield from (
        each for each in task.distances.idle_arguments() if not (teaches and each[0] == "dinov2_root")
    )
