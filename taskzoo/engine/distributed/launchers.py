"""Where torchrun or srun has put this process."""

import logging
import os
import re
from dataclasses import dataclass

import psutil
from lightning_fabric.plugins.environments.cluster_environment import ClusterEnvironment
from lightning_fabric.plugins.environments.slurm import SLURMEnvironment
from lightning_fabric.plugins.environments.torchelastic import TorchElasticEnvironment

from taskzoo.core.loading import cores
from taskzoo.errors import UserError

log = logging.getLogger(__name__)

#: SLURM's names for an allocation whose shell is the user's own.
INTERACTIVE_JOBS = ("bash", "interactive")
FIRST_PORT = 15_000
PORTS = 10_000
PORTS_BETWEEN_STEPS = 1_009  # so that two steps of one job, and its neighbours in the queue, can share a node


@dataclass(frozen=True)
class Launch:
    """This process's place among those that a launcher has started."""

    launcher: str
    nodes: int
    per_node: int
    rank: int
    node_rank: int
    local_rank: int
    address: str
    port: int


class LaunchedEnvironment(ClusterEnvironment):
    """Tells Lightning of a `Launch`. Its own class for SLURM reads the job's variables, not the step's."""

    def __init__(self, launch: Launch) -> None:
        self.launch = launch

    @property
    def creates_processes_externally(self) -> bool:
        return True

    @property
    def main_address(self) -> str:
        return self.launch.address

    @property
    def main_port(self) -> int:
        return self.launch.port

    @staticmethod
    def detect() -> bool:
        return find_launch() is not None

    def world_size(self) -> int:
        return self.launch.nodes * self.launch.per_node

    def set_world_size(self, size: int) -> None:
        """The launcher has fixed it."""

    def global_rank(self) -> int:
        return self.launch.rank

    def set_global_rank(self, rank: int) -> None:
        """The launcher has fixed it."""

    def local_rank(self) -> int:
        return self.launch.local_rank

    def node_rank(self) -> int:
        return self.launch.node_rank


def find_launch() -> Launch | None:
    """Return None where this process is alone, and so starts any other ranks itself."""
    if TorchElasticEnvironment.detect():  # first, as it may run inside a SLURM step
        return _torchrun()
    if _number("SLURM_STEP_NUM_TASKS", 1) > 1 and not _is_typed_in_a_step_shell():
        return _srun()
    return None


def refuse_missing_srun(devices_given: bool, nodes_given: bool) -> None:
    """Stop a batch script that asked for several tasks and starts one, unless its keys say that it means to."""
    tasks = _number("SLURM_NTASKS", 1)
    is_interactive = os.environ.get("SLURM_JOB_NAME") in INTERACTIVE_JOBS
    if tasks == 1 or "SLURM_STEP_NUM_TASKS" in os.environ or is_interactive:
        return
    nodes = _number("SLURM_NNODES", 1)
    if devices_given and (nodes == 1 or nodes_given):
        return
    keys = "trainer.devices=N" + (" trainer.num_nodes=1" if nodes > 1 else "")
    raise UserError(
        f"This SLURM job has {tasks} tasks on {nodes} node(s), but the command was started without srun. "
        f"Put srun in front of it. Or add {keys} to use N devices of this node from one task."
    )


def _number(variable: str, default: int | None = None) -> int:
    return int(os.environ[variable] if default is None else os.environ.get(variable, default))


def _torchrun() -> Launch:
    elastic = TorchElasticEnvironment()
    per_node = _number("LOCAL_WORLD_SIZE")
    nodes = _number("GROUP_WORLD_SIZE", elastic.world_size() // per_node)
    if nodes * per_node != elastic.world_size():
        raise UserError(
            f"torchrun started {per_node} of {elastic.world_size()} processes on this node, but every node needs "
            "equally many. Give each the same --nproc-per-node."
        )
    return Launch(
        launcher="torchrun",
        nodes=nodes,
        per_node=per_node,
        rank=elastic.global_rank(),
        node_rank=elastic.node_rank(),
        local_rank=elastic.local_rank(),
        address=elastic.main_address,
        port=elastic.main_port,
    )


def _is_typed_in_a_step_shell() -> bool:
    """`srun -n4 --pty bash` is a step of four tasks, but what is typed in its shell runs only once."""
    return (
        "SLURM_PTY_PORT" in os.environ  # which an srun that is typed there passes on to its tasks too
        and _number("SLURM_TASK_PID", 0) != os.getpid()
        and psutil.Process().terminal() is not None
    )


def _srun() -> Launch:
    counts = _tasks_on_each_node()
    if len(set(counts)) > 1:
        raise UserError(
            f"srun placed {sum(counts)} tasks as {' + '.join(map(str, counts))}, but every node needs equally "
            "many. Ask for --nodes and --ntasks-per-node instead of --ntasks."
        )
    if (asked := _number("SLURM_CPUS_PER_TASK", 1)) > cores():
        log.warning(
            "The job has %d CPUs a task, but this task may use only %d. Add --cpus-per-task=%d to srun too.",
            asked,
            cores(),
            asked,
        )
    hosts = os.environ.get("SLURM_STEP_NODELIST") or os.environ.get("SLURM_NODELIST", "127.0.0.1")
    first_host = SLURMEnvironment.resolve_root_node_address(hosts) if len(counts) > 1 else "127.0.0.1"
    offset = _number("SLURM_JOB_ID", 0) + PORTS_BETWEEN_STEPS * _number("SLURM_STEP_ID", 0)
    return Launch(
        launcher="srun",
        nodes=len(counts),
        per_node=counts[0],
        rank=_number("SLURM_PROCID"),
        node_rank=_number("SLURM_NODEID", 0),
        local_rank=_number("SLURM_LOCALID"),
        address=os.environ.get("MASTER_ADDR", first_host),
        port=_number("MASTER_PORT", FIRST_PORT + offset % PORTS),
    )


def _tasks_on_each_node() -> list[int]:
    """SLURM writes 4, 4 and 3 tasks as `4(x2),3`."""
    groups = re.findall(r"(\d+)(?:\(x(\d+)\))?", os.environ["SLURM_STEP_TASKS_PER_NODE"])
    return [int(tasks) for tasks, nodes in groups for _ in range(int(nodes or 1))]
