"""Where torchrun or srun has put this process."""

import logging
import os
from dataclasses import dataclass

from lightning_fabric.plugins.environments.cluster_environment import ClusterEnvironment
from lightning_fabric.plugins.environments.slurm import SLURMEnvironment
from lightning_fabric.plugins.environments.torchelastic import TorchElasticEnvironment

from taskzoo.core.data.workers import cores
from taskzoo.engine.distributed import slurm
from taskzoo.errors import UserError

log = logging.getLogger(__name__)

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
    if TorchElasticEnvironment.detect():
        return _torchrun()
    return _srun() if slurm.tasks_are_ranks() else None


def _torchrun() -> Launch:
    elastic = TorchElasticEnvironment()
    per_node = int(os.environ["LOCAL_WORLD_SIZE"])
    nodes = int(os.environ.get("GROUP_WORLD_SIZE", elastic.world_size() // per_node))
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


def _srun() -> Launch:
    counts = slurm.tasks_on_each_node()
    if (asked := slurm.number("CPUS_PER_TASK", 1)) > cores():
        log.warning(
            "The job has %d CPUs a task, but this task may use only %d. Add --cpus-per-task=%d to srun too.",
            asked,
            cores(),
            asked,
        )
    hosts = os.environ.get("SLURM_STEP_NODELIST") or os.environ.get("SLURM_NODELIST", "127.0.0.1")
    first_host = SLURMEnvironment.resolve_root_node_address(hosts) if len(counts) > 1 else "127.0.0.1"
    offset = slurm.number("JOB_ID", 0) + PORTS_BETWEEN_STEPS * slurm.number("STEP_ID", 0)
    return Launch(
        launcher="srun",
        nodes=len(counts),
        per_node=counts[0],
        rank=int(os.environ["SLURM_PROCID"]),
        node_rank=slurm.number("NODEID", 0),
        local_rank=int(os.environ["SLURM_LOCALID"]),
        address=os.environ.get("MASTER_ADDR", first_host),
        port=int(os.environ.get("MASTER_PORT", FIRST_PORT + offset % PORTS)),
    )
