"""The task's arguments that have no effect under its other ones."""

from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from taskzoo.core.protocols import offers
from taskzoo.tasks.inversion.demo import DEMO_STEM
from taskzoo.tasks.inversion.protocol import StartsFromAverage

if TYPE_CHECKING:
    from taskzoo.tasks.inversion.task import Inversion


def idle_arguments(task: "Inversion") -> Iterator[tuple[str, str]]:
    """Yield each idle argument's name, and what to do about it."""
    yield from _of_start(task)
    weights = task.objective.weights
    if "lpips" not in weights:
        yield "tune_until_lpips", "It needs the lpips loss. Set task.losses.lpips, or leave it out."
        if not task.objective.files["alexnet_file"]:
            yield "lpips_file", "Set task.losses.lpips or task.alexnet_file, or leave it out."
    if "moco" not in weights:
        yield "moco_file", "Set task.losses.moco, or leave it out."
    if not task.objective.adversarial_weight:
        for name in ("discriminator_lr", "r1_weight"):
            yield name, "There is no discriminator. Set task.losses.gan, or leave it out."
    if not task.has_deltas:
        for name in ("progressive_start", "progressive_every"):
            yield name, "This encoder has no stages. Choose model=e4e, or leave it out."
    if not task.refine_steps:
        yield "refine_lr", "Set task.refine_steps, or leave it out."
    if not task.tuning.steps:
        for name in ("tune_lr", "tune_until_lpips", "tune_locality"):
            yield name, "Set task.tune_steps, or leave it out."


def _of_start(task: "Inversion") -> Iterator[tuple[str, str]]:
    start = task.encoder_start
    if not Path(task.generator_file or "").name.startswith(DEMO_STEM):
        yield "demo_generator", "It is used only without task.generator. Leave one of the two out."
    if start.from_average and not offers(task.model, StartsFromAverage):
        yield "start_from_average", "The encoder has no method start_from(average). Add one, or leave it out."
    if start.trunk_start != "imagenet":
        yield "imagenet_file", "Add task.trunk_start=imagenet, or leave it out."
    if task.network_set.is_fine_tuning:
        asked = {
            "init": start.init != "none",
            "trunk_start": start.trunk_start != "random",
            "imagenet_file": True,
        }
        for name in filter(asked.get, asked):
            yield name, "The encoder starts from weights=. Leave one of the two out."
