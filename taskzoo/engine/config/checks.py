"""Checks the keys that no constructor of ours sees."""

from typing import Any

from pytorch_lightning import Trainer

from taskzoo.core.schedules import Length
from taskzoo.engine.config import tree
from taskzoo.engine.config.classes import check_node, parameters_of
from taskzoo.engine.config.nested import Config
from taskzoo.errors import UserError, check_at_least, check_choice
from taskzoo.io.limits import set_limits

TOP_LEVEL = {
    "seed": int,
    "activation_checkpointing": bool,
    "from_scratch": bool,
    "overwrite": bool,
    "embed": bool,
    "steps": int,
    "max_seconds": float,
    "log_to_run": bool,
    "sets": dict[str, str],
    "count": int | None,
}
TRAINER: dict[str, Any] = {
    "accelerator": str,
    "devices": int | str | list[int],
    "num_nodes": int,
    "max_steps": Length | None,
    "max_epochs": int | float | None,
    "val_check_interval": Length,
    "accumulate_grad_batches": int,
    "gradient_clip_val": float | None,
    "limit_val_batches": int | float | None,
    "log_every_n_steps": int,
    "fast_dev_run": bool | int,
    "deterministic": bool | str,
    "sync_batchnorm": bool,
    "max_nonfinite_steps": int,
}
#: Lightning's other arguments that work beside the engine, with a `+`.
PASSED_TO_LIGHTNING = ("benchmark", "detect_anomaly", "profiler", "max_time", "min_steps")
CHECKPOINT = {
    "monitor": str | None,
    "mode": str,
    "every": Length | None,
    "every_minutes": float | None,
    "keep_every": Length | None,
}


def check_config(config: Config, command: str) -> None:
    """Refuse unknown keys and impossible values, and put the limits on files into force."""
    known = dict.fromkeys([*tree.compose(command, {}), *tree.GROUPS], Any)
    check_node("", config, known | {key: kind for key, kind in TOP_LEVEL.items() if key in known})
    trainer = config["trainer"]
    for name in trainer.keys() - TRAINER.keys() - set(PASSED_TO_LIGHTNING):
        if name in parameters_of(Trainer):
            advice = f"Use {name}=..." if name in known else "See docs/configuration.md for its keys."
            raise UserError(f"trainer.{name} is set by the engine. {advice}")
    check_node("trainer", trainer, TRAINER | dict.fromkeys(PASSED_TO_LIGHTNING, Any))
    check_node("checkpoint", config["checkpoint"], CHECKPOINT)
    strategy = config["strategy"]
    stage = {"stage": int} if strategy["name"] == "deepspeed" else {}
    check_node("strategy", strategy, {"name": str, "timeout": float} | stage)
    check_node("limits", config["limits"], dict.fromkeys(known_limits(), float | None))
    batches = {key: config["data"][key] for key in ("batch_size", "global_batch_size")}
    check_node("data", batches, {"batch_size": int, "global_batch_size": int | None})
    check_choice("checkpoint.mode", config["checkpoint"]["mode"], ("auto", "min", "max"))
    check_choice("compile", config["compile"], ("auto", True, False))
    for name in ("num_nodes", "accumulate_grad_batches", "log_every_n_steps", "max_nonfinite_steps"):
        check_at_least(f"trainer.{name}", trainer[name])
    for name, size in batches.items():
        check_at_least(f"data.{name}", 1 if size is None else size)
    check_at_least("trainer.gradient_clip_val", trainer["gradient_clip_val"] or 0, 0)
    if trainer["limit_val_batches"] is not None and trainer["limit_val_batches"] <= 0:
        raise UserError("trainer.limit_val_batches must be above 0: a run always validates at its end.")
    apply_limits(config)


def known_limits() -> list[str]:
    return list(tree.compose("train", {})["limits"])


def apply_limits(config: Config) -> None:
    set_limits(**{key: None if value is None else int(value) for key, value in config["limits"].items()})
