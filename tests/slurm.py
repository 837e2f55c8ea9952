"""The variables that SLURM gives a batch script and the tasks of a step, with every node on loopback."""

import itertools

from tests.commands import free_port


def batch_script(tasks, nodes=1, **more):
    """What sbatch sets. The script itself is task 0 of no step."""
    job = {"JOB_ID": 7, "JOB_NAME": "zoo", "NTASKS": tasks, "NNODES": nodes, "NODELIST": "127.0.0.1"}
    job |= {"PROCID": 0, "LOCALID": 0, "NODEID": 0}
    return {f"SLURM_{name}": str(value) for name, value in (job | more).items()}


def step(*tasks_on_nodes, **more):
    """What srun sets for each of its tasks. `step(2, 2)` has two tasks on each of two nodes."""
    runs = [(count, len(list(same))) for count, same in itertools.groupby(tasks_on_nodes)]
    shared = {
        "STEP_ID": 0,
        "STEP_NUM_TASKS": sum(tasks_on_nodes),
        "STEP_NUM_NODES": len(tasks_on_nodes),
        "STEP_NODELIST": "127.0.0.1",
        "STEP_TASKS_PER_NODE": ",".join(f"{count}(x{n})" if n > 1 else str(count) for count, n in runs),
    }
    places = [(node, local) for node, count in enumerate(tasks_on_nodes) for local in range(count)]
    port = {"MASTER_PORT": str(free_port())}
    return [
        batch_script(
            len(places), len(tasks_on_nodes), **shared, PROCID=rank, NODEID=node, LOCALID=local, **more
        )
        | port
        for rank, (node, local) in enumerate(places)
    ]


def srun(cli, tasks, command, *arguments, **options):
    """Start the command once for each task of a `step`, and return what is running."""
    return [cli.start(command, *arguments, env=task, **options) for task in tasks]


def while_listing(action):
    """Return a `patch` that runs `action` while the data is listed."""
    return f"""
import os, signal, time
from taskzoo.core.data import DataModule
original = DataModule.find
def find(data):
    {action}
    return original(data)
DataModule.find = find
"""
