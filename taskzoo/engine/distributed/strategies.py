"""The options of `strategy=`."""

from taskzoo.engine.config.settings import Settings
from taskzoo.engine.distributed.ddp import DataParallel
from taskzoo.engine.distributed.deepspeed import OneFileDeepSpeed
from taskzoo.engine.distributed.portable import PortableStrategy
from taskzoo.engine.distributed.sharded import ShardedDDP
from taskzoo.errors import UserError, check_choice

STRATEGIES: dict[str, type[PortableStrategy]] = {
    "auto": DataParallel,
    "ddp": DataParallel,
    "ddp_sharded": ShardedDDP,
    "deepspeed": OneFileDeepSpeed,
}


def strategy_class(settings: Settings) -> type[PortableStrategy]:
    chosen = settings.strategy
    check_choice("strategy.name", chosen.name, STRATEGIES)
    if chosen.stage is not None and STRATEGIES[chosen.name] is not OneFileDeepSpeed:
        raise UserError(f"strategy.stage is not a key of strategy={chosen.name}. Use strategy=deepspeed.")
    return STRATEGIES[chosen.name]


def always_connects(settings: Settings) -> bool:
    """Whether the strategy needs a process group even for one process."""
    return settings.strategy.name != "auto"
