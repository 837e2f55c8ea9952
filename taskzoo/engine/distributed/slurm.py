"""What SLURM's variables say of a job. Imports no torch, so that a job that cannot work is refused at once."""

import os
import re

import psutil

from taskzoo.engine.config.request import Request
from taskzoo.errors import UserError

COMMANDS_WITH_RANKS = ("train", "eval", "predict", "benchmark")
#: SLURM's names for an allocation whose shell is the user's own.
INTERACTIVE_JOBS = ("bash", "interactive")


def number(name: str, default: int) -> int:
    """Return the variable `SLURM_<name>`."""
    return int(os.environ.get(f"SLURM_{name}", default))


def is_under_torchrun() -> bool:
    return "TORCHELASTIC_RUN_ID" in os.environ


def tasks_are_ranks() -> bool:
    """Whether srun has started this command several times, and has left starting the ranks to no torchrun."""
    return number("STEP_NUM_TASKS", 1) > 1 and not (is_under_torchrun() or _is_typed_in_a_step_shell())


def tasks_on_each_node() -> list[int]:
    """Count the step's tasks. SLURM writes 4, 4 and 3 as `4(x2),3`."""
    groups = re.findall(r"(\d+)(?:\(x(\d+)\))?", os.environ["SLURM_STEP_TASKS_PER_NODE"])
    return [int(tasks) for tasks, nodes in groups for _ in range(int(nodes or 1))]


def refuse_unworkable_job(request: Request) -> None:
    """Stop a job whose ranks would never meet, or would collide."""
    if request.command not in COMMANDS_WITH_RANKS:
        return
    if tasks_are_ranks() and len(set(counts := tasks_on_each_node())) > 1:
        raise UserError(
            f"srun placed {sum(counts)} tasks as {' + '.join(map(str, counts))}, but every node needs equally "
            "many. Ask for --nodes and --ntasks-per-node instead of --ntasks."
        )
    nodes = number("NNODES", 1)
    keys = {"trainer.devices": "N"} | ({"trainer.num_nodes": "1"} if nodes > 1 else {})
    if _lacks_launcher() and not keys.keys() <= request.values.keys():
        raise UserError(
            f"This SLURM job has {number('NTASKS', 1)} tasks on {nodes} node(s), but the command was started "
            "without srun. Put srun in front of it. Or, to use N devices of this node from one task, add "
            + " ".join(f"{key}={value}" for key, value in keys.items())
        )


def _lacks_launcher() -> bool:
    is_launched = "SLURM_STEP_NUM_TASKS" in os.environ or "LOCAL_RANK" in os.environ
    is_interactive = os.environ.get("SLURM_JOB_NAME") in INTERACTIVE_JOBS
    return number("NTASKS", 1) > 1 and not (is_launched or is_interactive)


def _is_typed_in_a_step_shell() -> bool:
    """`srun -n4 --pty bash` is a step of four tasks, but what is typed in its shell runs only once."""
    return (
        "SLURM_PTY_PORT" in os.environ  # which an srun that is typed there passes on to its tasks too
        and number("TASK_PID", 0) != os.getpid()
        and psutil.Process().terminal() is not None
    )
