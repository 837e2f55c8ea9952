"""The task's arguments that have no effect under its other ones."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from taskzoo.tasks.diffusion.conditions import Classes
from taskzoo.tasks.diffusion.pairs import GivenImage
from taskzoo.tasks.diffusion.text import Text

if TYPE_CHECKING:
    from taskzoo.tasks.diffusion.task import Diffusion

OF_PROCESS = {"ddpm": ("schedule", "timesteps", "beta_range", "prediction"), "edm": ("sigma_data",)}
OF_EDITING = ("strength", "mask_file", "repaints")
#: Each kind of condition: what it is, the keys that ask for it, and the arguments that only it reads.
OF_KIND = {
    Classes: ("classes", "task.conditional=true", ("classes", "class_name")),
    GivenImage: (
        "image",
        "task.condition=image",
        ("scale", "condition_channels", "target_depth", "samples_per_input"),
    ),
    Text: (
        "text",
        "task.condition=text model=dit",
        ("text_encoder", "text_encoder_hash", "max_tokens", "prompts"),
    ),
}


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
    yield from _of_conditions(task)
    if not task.alignment:
        for name in ("repa_encoder", "repa_block"):
            yield name, "Add task.losses.repa=0.5, or leave it out."
    if not task.condition.edits_inputs:
        for name in OF_EDITING:
            yield name, "This model takes its inputs as conditions, and does not edit them. Leave it out."
    elif not is_predicting:
        for name in OF_EDITING:
            yield name, "It is for predict with input=. Leave it out here."
    elif not task.editing.is_masked:
        yield "repaints", "It is for inpainting. Add task.mask_file, or leave it out."
    teaches = task.alignment and task.alignment.source == task.distances.dinov2_root
    yield from (
        each for each in task.distances.idle_arguments() if not (teaches and each[0] == "dinov2_root")
    )


def _of_conditions(task: "Diffusion") -> Iterator[tuple[str, str]]:
    for kind, (what, keys, names) in OF_KIND.items():
        for name in () if isinstance(task.condition, kind) else names:
            yield name, f"The model follows no {what}. Train with {keys}, or leave it out."
    if not task.condition.meanings():
        yield "label_dropout", "The model has no condition. Add task.conditional=true, or leave it out."
    elif not task.classes:
        yield "conditional", "task.condition replaces it. Leave it out, or set task.condition=null."
