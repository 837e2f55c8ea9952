"""Everything before a run's first step. Rank zero decides; the others build from its decisions."""

import logging
import secrets
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pytorch_lightning import Callback

from taskzoo.core.weights import load_exactly
from taskzoo.engine import build, checkpoints, console, hardware
from taskzoo.engine.blocks import choose_compile
from taskzoo.engine.build import AnyData, AnyTask
from taskzoo.engine.cluster import Cluster
from taskzoo.engine.config.classes import class_of, construct
from taskzoo.engine.config.nested import Config
from taskzoo.engine.config.request import Request
from taskzoo.engine.plan import Plan, plan_batches, plan_run
from taskzoo.engine.progress import RunProgress
from taskzoo.engine.run_folder import RunFolder
from taskzoo.engine.strategies.choose import check_strategy
from taskzoo.engine.weights import Weights, read_for
from taskzoo.errors import UserError

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Decisions:
    """What rank zero sends to the others."""

    config: Config
    plan: Plan
    held_out: list[str]
    checkpoint: Path | None
    baseline: dict[str, Any]


@dataclass
class Built:
    data: AnyData
    task: AnyTask
    callbacks: list[Callback]
    checkpoint: dict[str, Any] | None
    progress: RunProgress = field(default_factory=RunProgress)


def settle_choices(config: Config, cluster: Cluster) -> None:
    """Replace each `auto` that a resumed run must keep by its choice."""
    config["precision"] = hardware.choose_precision(config["precision"], cluster.accelerator, training=True)
    check_strategy(config, cluster)
    config["checkpoint"]["monitor"], config["checkpoint"]["mode"] = build.monitored(config)
    for node in config["callbacks"].values():
        if node.get("monitor", "") is None:
            node["monitor"] = config["checkpoint"]["monitor"]
    batching = plan_batches(config, cluster.world_size)
    if config["trainer"]["accumulate_grad_batches"] > 1:
        config["data"]["batch_size"], config["trainer"]["accumulate_grad_batches"] = batching.per_device, 1
    config["data"]["global_batch_size"] = batching.total


def prepared_data(config: Config, cluster: Cluster, held_out: list[str]) -> AnyData:
    data = build.build_data(config, batch_size=plan_batches(config, cluster.world_size).per_device)
    data.prepare_training(held_out)
    data.skip_log = Path(config["run_dir"]) / "skipped.txt"
    return data


def learn_from_data(config: Config, data: AnyData, folder: Path) -> None:
    """Fill in the task's and the model's arguments that follow from the data or from files."""
    build.pass_on(config, data.describe())
    build.pass_on(config, class_of("task", config["task"]).prepare(config["task"], data, folder))


def decide(
    config: Config, cluster: Cluster, folder: RunFolder, weights: Weights | None, request: Request
) -> tuple[Decisions, Built]:
    """Check everything that can be checked, on rank zero, writing nothing that marks the folder as a run's."""
    is_new = not (folder.path / "config.yaml").is_file()
    if config["needs_weights"] and not (config["weights"] or config["from_scratch"]):
        raise UserError(
            f"This recipe fine-tunes {config['needs_weights']}. Add weights=FILE, or from_scratch=true."
        )
    config["run_dir"] = str(folder.path)
    settle_choices(config, cluster)
    split = {} if is_new else folder.read("split.json", {})
    data = prepared_data(config, cluster, split.get("held_out", []))
    if split and split["fingerprint"] != data.fingerprint:
        log.warning(
            "The training files have changed since the run began, so it will not match an unbroken run."
        )
    plan = plan_run(config, plan_batches(config, cluster.world_size), len(data.items["train"]))
    config["trainer"] |= {"max_steps": plan.max_steps, "max_epochs": None}
    config["compile"] = choose_compile(config, cluster.accelerator, plan.max_steps)
    build.optimizer_factory(config)
    if is_new:
        learn_from_data(config, data, folder.path)
    if "id" in config["logger"]:
        logger = config["logger"]
        logger |= {"id": logger["id"] or secrets.token_hex(5), "name": logger["name"] or folder.path.name}
    path, checkpoint = checkpoints.newest_whole(folder.checkpoints) or (None, None)
    built = assemble(config, plan, data, checkpoint, weights, request)
    if built.progress.step > plan.max_steps:
        raise UserError(
            f"trainer.max_steps={plan.max_steps}, but the run is at step {built.progress.step}. Raise it."
        )
    task = built.task
    if task.baseline_samples and not task.baseline_state:
        task.to(cluster.device)  # fitting may run a frozen network
        task.baseline_state = task.fit_baseline(data.plain_training_batches(task.baseline_samples))
    return Decisions(config, plan, data.held_out, path, task.baseline_state), built


def follow(decisions: Decisions, cluster: Cluster, weights: Weights | None, request: Request) -> Built:
    """Build on another rank what rank zero has built."""
    data = prepared_data(decisions.config, cluster, decisions.held_out)
    checkpoint = checkpoints.read_checkpoint(decisions.checkpoint) if decisions.checkpoint else None
    built = assemble(decisions.config, decisions.plan, data, checkpoint, weights, request)
    built.task.baseline_state = decisions.baseline
    return built


def assemble(
    config: Config,
    plan: Plan,
    data: AnyData,
    checkpoint: dict[str, Any] | None,
    weights: Weights | None,
    request: Request,
) -> Built:
    task = build.build_task(config)
    schedule = build.build_schedule(config, task)
    schedule.bind(plan.max_steps, plan.steps_per_epoch)
    task.optimize_with(build.optimizer_factory(config), schedule)
    callbacks = [construct(f"callbacks.{name}", node) for name, node in config["callbacks"].items()]
    task.load_for("fit")
    if checkpoint is None:
        task.start_model()
    task.load_for("validate")
    if checkpoint is not None:
        _load_checkpoint(task, checkpoint, config)
        return Built(data, task, callbacks, checkpoint, RunProgress(**checkpoint["progress"]))
    if config["weights"]:
        build.load_for_fine_tuning(task, config, weights or read_for(request, config["weights"]))
    if task.ema is not None:
        task.ema.load_state_dict(task.model.state_dict())
    return Built(data, task, callbacks, None)


def _load_checkpoint(task: AnyTask, checkpoint: dict[str, Any], config: Config) -> None:
    state = checkpoint["state_dict"]
    if (task.ema is not None) != any(key.startswith("ema.") for key in state):
        raise UserError(
            "task.ema_decay: resuming cannot switch the EMA on or off. Fine-tune with weights= instead."
        )
    load_exactly(task, state, Path(config["run_dir"]) / "checkpoints" / checkpoints.LAST)
    task.on_load_checkpoint(checkpoint)


def headline(decisions: Decisions, built: Built, cluster: Cluster) -> str:
    """Say what will run."""
    config, batching, items = decisions.config, decisions.plan.batching, built.data.items
    parameters = sum(each.numel() for each in built.task.model.parameters())
    name, stage = config["strategy"]["name"], config["strategy"].get("stage")
    parts = [
        f"task {config['task']['name']}",
        f"preset {config['preset']}",
        f"{len(items['train']):,} training and {len(items['val']):,} validation samples",
        f"{console.count(parameters)} parameters",
        cluster.in_words()
        + ("" if name == "auto" else f" ({name} stage {stage})" if stage else f" ({name})"),
        f"global batch {batching.total}"
        + (f" (accumulating {batching.accumulate})" if batching.accumulate > 1 else ""),
        f"precision {config['precision']}" + (", compiled" if config["compile"] else ""),
    ]
    return " | ".join(parts)
