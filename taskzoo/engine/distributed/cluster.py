"""Starts or finds the other ranks, and lets them agree."""

import logging
import os
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from lightning_fabric.plugins.environments.cluster_environment import ClusterEnvironment
from lightning_fabric.plugins.environments.lightning import LightningEnvironment
from lightning_fabric.plugins.environments.slurm import SLURMEnvironment
from lightning_fabric.plugins.environments.torchelastic import TorchElasticEnvironment
from pytorch_lightning.utilities import rank_zero_only

from taskzoo.core.loading import cores
from taskzoo.engine import hardware
from taskzoo.engine.config.request import Request
from taskzoo.engine.config.settings import Settings
from taskzoo.engine.distributed.processes import command_line, start_child
from taskzoo.engine.run import console
from taskzoo.errors import UserError

log = logging.getLogger(__name__)

T = TypeVar("T")

GRACE_SECONDS = 10
SAVED_AND_STOPPED = (130, 143)


def _detect() -> tuple[ClusterEnvironment, tuple[int, int] | None]:
    """Return the environment, with its nodes and ranks per node if a launcher has fixed them."""
    if TorchElasticEnvironment.detect():
        per_node = int(os.environ["LOCAL_WORLD_SIZE"])
        return TorchElasticEnvironment(), (int(os.environ["WORLD_SIZE"]) // per_node, per_node)
    # A one-task job starts its own ranks, as on a workstation.
    if SLURMEnvironment.detect() and (tasks := int(os.environ["SLURM_NTASKS"])) > 1:
        fixed = os.environ.get("SLURM_NTASKS_PER_NODE")
        nodes = tasks // int(fixed) if fixed else int(os.environ.get("SLURM_NNODES", 1))
        os.environ.setdefault("SLURM_NTASKS_PER_NODE", str(tasks // nodes))
        return SLURMEnvironment(auto_requeue=False), (nodes, tasks // nodes)
    return LightningEnvironment(), None


class Cluster:
    """Use it as a context manager: leaving it ends the ranks that it started."""

    def __init__(self, settings: Settings, request: Request, always_connect: bool = False) -> None:
        self.command = request.command
        self.always_connect = always_connect
        self.timeout = timedelta(seconds=settings.strategy.timeout)
        self.accelerator = hardware.choose_accelerator(settings.trainer.accelerator)
        self.environment, launched = _detect()
        self.nodes = settings.trainer.num_nodes
        #: `trainer.devices`, or what a launcher has made of it.
        self.asked_devices = settings.trainer.devices
        if launched:
            self._follow_launcher(request, *launched)
        self.devices = hardware.choose_devices(self.asked_devices, self.accelerator)
        self.world_size = len(self.devices) * self.nodes
        self.local_rank = self.environment.local_rank() if self.world_size > 1 else 0
        self.rank = (
            self.environment.node_rank() * len(self.devices) + self.local_rank if self.world_size > 1 else 0
        )
        if self.nodes > 1 and not launched and "MASTER_ADDR" not in os.environ:
            raise UserError(
                f"trainer.num_nodes={self.nodes} needs a launcher. Start it with torchrun or srun."
            )
        self.on_lost_rank: Callable[[], None] = lambda: None
        self._children: list[subprocess.Popen[bytes]] = []
        self._control: Any = None
        # Loggers may be used before a Trainer has set this.
        rank_zero_only.rank = self.rank  # type: ignore[attr-defined]
        if self.rank:
            console.only_errors()

    def _follow_launcher(self, request: Request, nodes: int, per_node: int) -> None:
        for key, value in (("num_nodes", nodes), ("devices", per_node)):
            typed = request.values.get(f"trainer.{key}", value)
            if (len(typed) if isinstance(typed, list) else typed) not in (value, "auto", -1):
                raise UserError(
                    f"trainer.{key}={typed}, but the launcher started {per_node} process(es) on each of "
                    f"{nodes} node(s). Leave the key out; it follows the launcher."
                )
        self.nodes = nodes
        if not isinstance(request.values.get("trainer.devices"), list):
            self.asked_devices = per_node

    @property
    def device(self) -> torch.device:
        return self.parallel_devices[self.local_rank]

    @property
    def parallel_devices(self) -> list[torch.device]:
        return [
            torch.device("cuda", index) if self.accelerator == "cuda" else torch.device("cpu")
            for index in self.devices
        ]

    def in_words(self) -> str:
        kind = "GPU" if self.accelerator == "cuda" else "CPU process"
        plural = "" if self.world_size == 1 else "s" if kind == "GPU" else "es"
        return f"{self.world_size} {kind}{plural}" + (f" on {self.nodes} nodes" if self.nodes > 1 else "")

    def share(self, decide: Callable[[], T]) -> T:
        """Run `decide` on rank zero, bring up the other ranks, and give them its result."""
        if self.world_size == 1:
            decision = decide()
            if self.always_connect:
                self._connect()
            return decision
        started_here = not self.environment.creates_processes_externally
        outcome: list[Any] = [None]
        if started_here:
            # Mistakes are found before any process is started.
            outcome = [decide() if self.rank == 0 else None]
            self._start_ranks()
        self._connect()
        try:
            if self.rank == 0 and not started_here:
                outcome = [decide()]
        finally:
            dist.broadcast_object_list(outcome, 0, group=self._control)
        if outcome[0] is None:
            raise SystemExit(1)  # rank zero says why
        shared: T = outcome[0]
        return shared

    def largest(self, values: Sequence[int]) -> list[int]:
        """Return each value's maximum over the ranks, without waiting for any GPU."""
        if self.world_size == 1:
            return list(values)
        tensor = torch.tensor(values)
        dist.all_reduce(tensor, dist.ReduceOp.MAX, group=self._control)
        return tensor.tolist()

    def collect(self, value: T) -> list[T]:
        """Return every rank's `value` on rank zero, and nothing on the others. No GPU memory is used."""
        values: list[Any] | None = [None] * self.world_size if self.rank == 0 else None
        dist.gather_object(value, values, dst=0, group=self._control)
        return values or []

    def _start_ranks(self) -> None:
        os.environ.update(
            MASTER_ADDR=self.environment.main_address,
            MASTER_PORT=str(self.environment.main_port),
            NODE_RANK=str(self.environment.node_rank()),
            WORLD_SIZE=str(self.world_size),
            LOCAL_RANK="0",
        )
        for local_rank in range(1, len(self.devices)):
            self._children.append(
                start_child([*command_line(self.command), *sys.argv[1:]], LOCAL_RANK=str(local_rank))
            )
        threading.Thread(target=self._watch_children, daemon=True).start()

    def _connect(self) -> None:
        if self.accelerator == "cuda":
            torch.cuda.set_device(self.device)
        if self.world_size > 1 and "OMP_NUM_THREADS" not in os.environ:
            torch.set_num_threads(max(1, cores() // len(self.devices)))
        backend = "nccl" if self.accelerator == "cuda" else "gloo"
        os.environ.update(
            MASTER_ADDR=self.environment.main_address, MASTER_PORT=str(self.environment.main_port)
        )
        if self.nodes == 1 and sys.platform == "linux":
            os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
        dist.init_process_group(backend, rank=self.rank, world_size=self.world_size, timeout=self.timeout)
        if backend != "gloo":
            self._control = dist.new_group(backend="gloo", timeout=self.timeout)

    def _watch_children(self) -> None:
        """NCCL does not notice a dead peer, and neither backend does before all have connected."""
        while not (lost := [child for child in self._children if child.poll()]):
            time.sleep(0.2)
        code = lost[0].returncode
        if code in SAVED_AND_STOPPED and dist.is_initialized():
            return
        time.sleep(GRACE_SECONDS if dist.is_initialized() else 0)  # the main thread may end tidily by itself
        console.announce()
        log.error(
            "Rank %d has ended with status %d, so the others stop too.",
            self._children.index(lost[0]) + 1,
            code,
        )
        self.on_lost_rank()
        self._kill_children()
        os._exit(code if code in SAVED_AND_STOPPED else 1)

    def _kill_children(self) -> None:
        children = self._children
        self._children = []
        for child in children:
            child.kill()
            child.wait()

    def __enter__(self) -> "Cluster":
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind is None and dist.is_initialized():
            self.largest([0])  # nobody leaves while another rank still needs the store
            dist.destroy_process_group()
            for child in self._children:
                child.wait()
        self._kill_children()
