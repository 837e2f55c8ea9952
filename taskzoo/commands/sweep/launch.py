"""Hands a sweep to Hydra's sweeper and launcher, and ranks what they ran."""

import logging
import os
import secrets
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser

from taskzoo.commands.sweep.folders import JOB_FILE
from taskzoo.commands.sweep.job import Job
from taskzoo.commands.sweep.size import check_sweep_size
from taskzoo.commands.sweep.summary import OUTPUTS, summarise, why_weights_are_unranked
from taskzoo.engine.config import tree
from taskzoo.engine.config.draft import typed_folder
from taskzoo.engine.config.hydra_session import JOB_NUMBER_VARIABLE, run_hydra_main, search_path
from taskzoo.engine.config.request import Request, Typed, parse, quote
from taskzoo.engine.config.settings import Settings
from taskzoo.engine.configure import configure
from taskzoo.engine.distributed import slurm
from taskzoo.engine.distributed.processes import command_line
from taskzoo.engine.run import console
from taskzoo.engine.run.folder import RunFolder, new_folder, refuse_existing
from taskzoo.errors import UserError, import_extra

log = logging.getLogger(__name__)

PLUGINS = {
    "optuna": ("hydra_plugins.hydra_optuna_sweeper", "optuna"),
    "submitit": ("hydra_plugins.hydra_submitit_launcher", "submitit"),
}


def sweep(request: Request) -> None:
    if slurm.tasks_are_ranks():
        raise UserError(
            "srun started this sweep several times, and each would run every job. Ask for one task. To give each "
            "job N devices, add trainer.devices=N."
        )
    if os.environ.pop("WANDB_RUN_ID", None):
        log.warning("WANDB_RUN_ID is not used, as each job of a sweep is a W&B run of its own.")
    request = request.with_our_keys(sweep=True)
    for_hydra = [each for each in request.overrides if each.key.startswith("hydra")]
    own = [each for each in request.without("run_dir").overrides if each not in for_hydra]
    shared = [each for each in own if not each.sweeps]
    swept = [each for each in own if each.sweeps]
    if request.command != "train" and "resume" in request.values:
        raise UserError(f"A sweep of {request.command} cannot be resumed. Leave resume out.")
    if request.values.get("resume") not in (None, "auto"):
        raise UserError("To continue a sweep, repeat its command with run_dir=SWEEP_DIR resume=auto.")
    plugins = _plugins(for_hydra)
    check_sweep_size(request.overrides, is_grid="optuna" not in plugins)
    os.environ[JOB_NUMBER_VARIABLE] = "0"  # for the sample below; each job gets its own
    settings = _sample_settings(request, shared, swept)
    # This imports torch, so it waits until the typos are found.
    from taskzoo.engine.plan import plan_monitor

    monitor = plan_monitor(settings)
    metric = monitor.metric
    mode = monitor.mode
    folder = _sweep_folder(request)
    command = [*command_line(request.command), *(each.text for each in shared)]
    command += [f"--config-dir={each}" for each in request.config_dirs]
    job = Job(
        command,
        {each.key: each.value for each in shared} | _inferred(settings, own),
        folder,
        secrets.token_hex(4),
        metric,
        mode,
        f"{request.command}.log",
        settings.checkpoint.copy_to if request.command == "train" else None,
    )
    console.announce(
        f"sweep of task {settings.task.name} | preset {settings.preset} | in {folder} | "
        f"ranked by {metric} ({mode})"
    )
    with tempfile.TemporaryDirectory() as scratch:
        # Hydra's own files stay out of the way, but a remote launcher needs them on the shared disk.
        files = folder / ".hydra" if "submitit" in plugins else Path(scratch)
        arguments = [
            f"hydra.sweep.dir={quote(str(files))}",
            "hydra.output_subdir=null",
            search_path(request.config_dirs),
        ]
        arguments += ["hydra/job_logging=none", "hydra/hydra_logging=none"]
        if "optuna" in plugins:
            # With a seed, a repeated search proposes the same trials, which resume=auto then skips.
            arguments += [
                f"hydra.sweeper.direction={mode}imize",
                f"hydra.sweeper.sampler.seed={settings.seed}",
            ]
            import_extra("optuna", "optuna", "The optuna plug-in").logging.set_verbosity(logging.WARNING)
        # Hydra composes each job's config too, but only the choice of groups must make sense to it.
        arguments += [f"{key}={value}" for key, value in _inferred(settings, own).items()]
        arguments += [
            _forced(each, request)
            for each in own
            if each.sweeps or tree.is_group(each.key, request.config_dirs)
        ]
        try:
            _run_hydra(job, request.command, [*arguments, *(each.text for each in for_hydra)])
        finally:
            jobs = summarise(folder, job.sweep_id, metric, mode)
    if unfinished := [str(each.job) for each in jobs if each.status != "finished"]:
        raise UserError(
            f"{len(unfinished)} of {len(jobs)} jobs did not finish: {', '.join(unfinished)}. Their messages are above, "
            f"and in their folders' {job.log_name}."
        )
    if reason := why_weights_are_unranked(jobs, metric):
        raise UserError(reason)


def _plugins(overrides: list[Typed]) -> set[str]:
    chosen = [str(each.value) for each in overrides if each.key in ("hydra/sweeper", "hydra/launcher")]
    used = {name for name in PLUGINS for option in chosen if option.startswith(name)}
    for name in used:
        import_extra(*PLUGINS[name], f"The {name} plug-in")
    return used


def _choices(typed: Typed) -> list[str]:
    override = OverridesParser.create().parse_override(typed.text)
    return list(override.sweep_string_iterator()) if override.is_discrete_sweep() else ["0"]


def _sample_settings(request: Request, shared: list[Typed], swept: list[Typed]) -> Settings:
    """Return the settings with the first of each swept value, which shows typos before any job starts."""
    firsts = []
    for each in swept:
        if tree.is_group(each.key, request.config_dirs):
            for option in [choice for choice in _choices(each) if not choice.startswith("[")]:
                tree.check_option(each.key, option, request.config_dirs, tree.typed_task(request))
        firsts.append(parse(f"{each.text.partition('=')[0]}={_choices(each)[0]}"))
    if any(each.key == "task" for each in swept):
        raise UserError(
            "Tasks have different metrics, so one sweep cannot rank them. Run one sweep per task."
        )
    return configure(replace(request, overrides=(*shared, *firsts)).without("resume")).settings


def _inferred(settings: Settings, overrides: list[Typed]) -> dict[str, str]:
    """The task, where `weights=` implies it."""
    return (
        {} if any(each.key in ("task", "experiment") for each in overrides) else {"task": settings.task.name}
    )


def _forced(typed: Typed, request: Request) -> str:
    if tree.is_group(typed.key, request.config_dirs):
        return typed.text.lstrip("+") if typed.key in tree.GROUPS else typed.text
    # The job gets one `+` back where it was typed with any.
    return "+" + typed.text.lstrip("+") if typed.adds else f"++{typed.text}"


def _sweep_folder(request: Request) -> Path:
    folder = typed_folder(request)
    resuming = request.values.get("resume") == "auto"
    if folder is None:
        if resuming:
            raise UserError("resume=auto needs a fixed folder to look in. Add run_dir=DIR.")
        return new_folder(Path("runs", "sweeps"))
    if RunFolder(folder).holds_run():
        raise UserError(f"run_dir: {folder} holds a single run. Choose a new folder for the sweep.")
    if not any(folder.glob(f"*/{JOB_FILE}")):
        refuse_existing(folder, OUTPUTS)
    elif not resuming:
        raise UserError(
            f"run_dir: {folder} holds another sweep. Choose a new folder, or continue it with resume=auto."
        )
    folder.mkdir(parents=True, exist_ok=True)
    return folder


def _run_hydra(job: Job, command: str, arguments: list[str]) -> None:
    def run_job(config: Any) -> float:
        return job(config)

    run_hydra_main(run_job, command, ["--multirun", *arguments])
