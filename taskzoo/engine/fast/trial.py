"""Decides `compile=auto` and `kernels=auto` at the start of a long run, on rank zero.

No fast path is trusted. Each runs in a child process beside the plain one, and is kept if it agrees and is faster.
"""

import logging
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from taskzoo.engine.blocks import compiling_helps
from taskzoo.engine.configure import Invocation
from taskzoo.engine.distributed.cluster import Cluster
from taskzoo.engine.fast import paths, verdicts
from taskzoo.engine.fast.measuring import measure
from taskzoo.engine.fast.paths import COMPILED, GRAPHS, PATHS, FastPath
from taskzoo.engine.fast.verdicts import Verdict
from taskzoo.engine.plan import Plan
from taskzoo.engine.preparation import Prepared
from taskzoo.engine.run.folder import RunFolder

log = logging.getLogger(__name__)

RECORD = "trial.json"
STEPS_THAT_REPAY = 2000
#: A smaller gain may be the clock's noise.
LEAST_GAIN = 1.03


def is_long(prepared: Prepared) -> bool:
    return prepared.settings.preset == "full" and prepared.plan.timing.max_steps >= STEPS_THAT_REPAY


def candidates(prepared: Prepared, cluster: Cluster) -> list[FastPath]:
    """Return the paths that are left to the trial and can work. A resumed run has those of another machine."""
    settings = prepared.settings
    plan = prepared.plan
    keys = set()
    if settings.compile and is_long(prepared):
        keys = {path.key for path in PATHS if getattr(settings, path.key) == "auto"}
    if not compiling_helps(prepared.task.model, cluster.accelerator, plan.precision):
        keys.discard("compile")
    earlier = RunFolder(plan.run_dir).read(RECORD, {})
    if earlier and earlier.get("machine") != verdicts.machine(cluster.device):
        keys |= {key for key in earlier.get("keys", ()) if getattr(plan, key) and key not in settings.given}
    return [path for path in PATHS if path.key in keys and not paths.obstacle(path, prepared, cluster)]


def run_trial(invocation: Invocation, prepared: Prepared, cluster: Cluster, tried: list[FastPath]) -> Plan:
    """Return the plan with those of the `tried` paths that pass. Say which, and record why."""
    keys = sorted({path.key for path in tried})
    plan = replace(prepared.plan, **dict.fromkeys(keys, False))  # type: ignore[arg-type]
    batches = two_batches(prepared)
    facts = _facts(prepared, batches[0])
    invocation = replace(invocation, settings=prepared.settings)
    found: dict[FastPath, Verdict] = {}

    def decide(path: FastPath, before: Plan) -> Verdict:
        log.info("Trying %s, once for this machine and these shapes; compile=false skips it.", path.name)
        job = (invocation, replace(before, loggers=(), callbacks=()), path, batches, cluster.device)
        return verdicts.from_child(measure, *job, seconds=prepared.settings.trial_seconds)

    for path in tried:
        if path is GRAPHS and "gain" not in found.get(COMPILED, {}):
            continue
        found[path] = verdicts.remembered(
            facts | {"path": path.name, "compile": plan.compile, "kernels": plan.kernels},
            partial(decide, path, plan),
            cluster.device,
        )
        if _is_kept(found[path]):
            plan = path.added_to(plan)
    record = {"machine": verdicts.machine(cluster.device), "keys": keys}
    by_name = {path.name: verdict | {"kept": _is_kept(verdict)} for path, verdict in found.items()}
    RunFolder(plan.run_dir).write(RECORD, record | {"paths": by_name})
    level = logging.INFO if all("gain" in each for each in found.values()) else logging.WARNING
    log.log(level, "%s", _in_words(found))
    return plan


def two_batches(prepared: Prepared) -> list[Any]:
    """Return the run's first two micro-batches, on the CPU."""
    size = prepared.plan.batching.per_device
    both = prepared.data.training_batch(torch.device("cpu"), 2 * size)
    halves = (slice(size), slice(size, None))
    return [type(both)(*(None if field is None else field[half] for field in both)) for half in halves]


def _is_kept(verdict: Verdict) -> bool:
    return verdict.get("gain", 0) >= LEAST_GAIN


def _facts(prepared: Prepared, batch: Any) -> dict[str, Any]:
    """Return what decides a pass's operations. Of a float, only zero can matter, so a sweep shares one verdict."""
    settings = prepared.settings
    plan = prepared.plan
    task = prepared.task
    return {
        "code": verdicts.code_digest(task),
        "arguments": tree_map_only(float, bool, [dict(plan.task.arguments), dict(plan.model.arguments)]),
        "trained": [(name, each.shape) for name, each in task.named_parameters() if each.requires_grad],
        "batch": [(each.shape, each.dtype) for each in tree_leaves(batch) if isinstance(each, Tensor)],
        "precision": plan.precision,
        "deterministic": settings.trainer.deterministic,
        "activation_checkpointing": settings.activation_checkpointing,
        "seconds": settings.trial_seconds,
    }


def _in_words(found: dict[FastPath, Verdict]) -> str:
    gain = 1.0
    kept = []
    left_out = []
    for path, verdict in found.items():
        if _is_kept(verdict):
            gain *= verdict["gain"]
            kept.append(path.name)
        elif "gain" in verdict:
            left_out.append(f"{path.name}, no faster ({verdict['gain']:.2f} times the speed)")
        elif "failure" in verdict:
            left_out.append(f"{path.name}, which {verdict['failure']}")
        else:
            left_out.append(f"{path.name}, as {verdict['disagreement']}")
    chosen = f"{' and '.join(kept)}, {gain:.2f} times as fast as the plain path" if kept else "the plain path"
    return f"Trial: chose {chosen}." + (f" Left out: {'; '.join(left_out)}." if left_out else "")
