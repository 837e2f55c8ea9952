"""Turns batch sizes and lengths, in whatever unit they were given, into optimizer steps."""

import math
from dataclasses import dataclass

from taskzoo.core.schedules import Length, to_steps
from taskzoo.engine.config.nested import Config
from taskzoo.errors import UserError, check_at_least


@dataclass(frozen=True)
class Batching:
    per_device: int
    accumulate: int
    total: int


@dataclass(frozen=True)
class Plan:
    batching: Batching
    steps_per_epoch: int
    max_steps: int
    validate_every: int
    save_every: int | None
    keep_every: int | None

    def validates_at(self, step: int) -> bool:
        return step % self.validate_every == 0 or step == self.max_steps


def plan_batches(config: Config, world_size: int) -> Batching:
    """`data.batch_size` is the most that a device takes; accumulation makes up the global batch."""
    size, total = config["data"]["batch_size"], config["data"]["global_batch_size"]
    accumulate = config["trainer"]["accumulate_grad_batches"]
    if total is None:
        return Batching(size, accumulate, size * accumulate * world_size)
    parts = world_size * accumulate
    if total % parts:
        among = f"{world_size} devices" + (f" x {accumulate} accumulated batches" if accumulate > 1 else "")
        raise UserError(
            f"The global batch of {total} does not divide among {among}. Use a device count that divides it, "
            f"or set data.global_batch_size={max(1, round(total / parts)) * parts}."
        )
    per_device = max(each for each in range(1, min(size, total // parts) + 1) if total // parts % each == 0)
    return Batching(per_device, total // (world_size * per_device), total)


def plan_run(config: Config, batching: Batching, samples: int) -> Plan:
    trainer, checkpoint = config["trainer"], config["checkpoint"]
    per_epoch = math.ceil(samples / batching.total)

    def period(key: str, length: Length) -> int:
        steps = to_steps(key, length, per_epoch)
        check_at_least(key, steps)
        return steps

    lengths = []
    if trainer["max_steps"] not in (None, -1):
        lengths.append(to_steps("trainer.max_steps", trainer["max_steps"], per_epoch))
    if trainer["max_epochs"] not in (None, -1):
        check_at_least("trainer.max_epochs", trainer["max_epochs"], 0)
        lengths.append(math.ceil(trainer["max_epochs"] * per_epoch))
    if trainer["fast_dev_run"]:
        lengths = [int(trainer["fast_dev_run"])]
    if not lengths:
        raise UserError("The run has no length. Set trainer.max_steps or trainer.max_epochs.")
    save_every, keep_every = (
        None if checkpoint[key] is None else period(f"checkpoint.{key}", checkpoint[key])
        for key in ("every", "keep_every")
    )
    validate_every = period("trainer.val_check_interval", trainer["val_check_interval"])
    return Plan(batching, per_epoch, min(lengths), validate_every, save_every, keep_every)
