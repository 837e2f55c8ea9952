"""Starts or finds the other ranks, and lets them agree."""

import contextlib
import logging
import os
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from lightning_fabric.plugins.environments.cluster_environment import ClusterEnvironment
from lightning_fabric.plugins.environments.lightning import LightningEnvironment
from pytorch_lightning.utilities import rank_zero_only

from taskzoo.core.data.workers import cores_per_rank
from taskzoo.core.signals import SAVED_AND_STOPPED, in_background
from taskzoo.engine import hardware
from taskzoo.engine.config.request import Request
from taskzoo.engine.config.settings import Settings
from taskzoo.engine.distributed.launchers import Launch, LaunchedEnvironment, find_launch
from taskzoo.engine.distributed.processes import command_line, start_child
from taskzoo.engine.distributed.slurm import is_under_torchrun
from taskzoo.engine.run import console
from taskzoo.engine.run.failures import Interrupted
from taskzoo.errors import UserError

log = logging.getLogger(__name__)

T = TypeVar("T")

GRACE_SECONDS = 10
POLL_SECONDS = 0.02
START_UP_WAIT = timedelta(hours=24)
LOOPBACK = {"linux": "lo", "darwin": "lo0"}


class Cluster:
    """Use it as a context manager: leaving it ends the ranks that it started."""

    def __init__(self, settings: Settings, request: Request, always_connect: bool = False) -> None:
        self.command = request.command
        self.always_connect = always_connect
        self.timeout = timedelta(seconds=settings.strategy.timeout)
        self.accelerator = hardware.choose_accelerator(settings.trainer.accelerator)
        self.environment: ClusterEnvironment = LightningEnvironment()
        self.nodes = settings.trainer.num_nodes
        #: `trainer.devices`, or what a launcher has made of it.
        self.asked_devices = settings.trainer.devices
        #: The indices of the devices that this process's node uses, as this process sees them.
        self.devices: list[int] = []
        self.per_node = 1
        self.rank = 0
        if launch := find_launch():
            self._follow_launcher(request, launch)
        else:
            self._place_ranks()
        self.world_size = self.per_node * self.nodes
        self.local_rank = self.environment.local_rank() if self.world_size > 1 else 0
        if self.accelerator == "cuda":
            hardware.select_gpu(self.device)
        self.on_lost_rank: Callable[[], None] = lambda: None
        self._children: list[subprocess.Popen[bytes]] = []
        self._control: Any = None
        self._patient: Any = None
        # Loggers may be used before a Trainer has set this.
        rank_zero_only.rank = self.rank  # type: ignore[attr-defined]
        if self.rank:
            console.only_errors()

    def _place_ranks(self) -> None:
        """Without a launcher, the first process of each node starts the others."""
        if self.nodes > 1 and "MASTER_ADDR" not in os.environ:
            raise UserError(
                f"trainer.num_nodes={self.nodes} needs a launcher. Start it with torchrun or srun."
            )
        self.devices = hardware.choose_devices(self.asked_devices, self.accelerator)
        self.per_node = len(self.devices)
        if self.per_node * self.nodes > 1:
            self.rank = self.environment.node_rank() * self.per_node + self.environment.local_rank()

    def _follow_launcher(self, request: Request, launch: Launch) -> None:
        for key, value in (("num_nodes", launch.nodes), ("devices", launch.per_node)):
            typed = request.values.get(f"trainer.{key}", value)
            if (len(typed) if isinstance(typed, list) else typed) not in (value, "auto", -1):
                raise UserError(
                    f"trainer.{key}={typed}, but {launch.launcher} started {launch.per_node} process(es) on each "
                    f"of {launch.nodes} node(s). Leave the key out; it follows the launcher."
                )
        self.nodes = launch.nodes
        self.per_node = launch.per_node
        self.rank = launch.rank
        if not isinstance(request.values.get("trainer.devices"), list):
            self.asked_devices = launch.per_node
        if self._has_own_gpu(launch):
            self.devices = [0]
            launch = replace(launch, local_rank=0)  # Lightning and DeepSpeed take it for the GPU's index
        else:
            self.devices = hardware.choose_devices(self.asked_devices, self.accelerator)
        self.environment = LaunchedEnvironment(launch)

    def _has_own_gpu(self, launch: Launch) -> bool:
        """With `--gpus-per-task=1` each task sees only its own GPU, as number 0."""
        if self.accelerator != "cuda" or (seen := torch.cuda.device_count()) >= launch.per_node:
            return False
        if launch.launcher == "srun" and seen == 1:
            return True
        option = "--ntasks-per-node" if launch.launcher == "srun" else "--nproc-per-node"
        raise UserError(
            f"{launch.launcher} started {launch.per_node} processes on this node, but they see {seen} GPU(s). "
            f"Make {option} the number of GPUs on a node."
        )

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
        """Say what the command runs on, for its first line."""
        is_one = self.world_size == 1
        if self.accelerator == "cuda":
            kind = f"{'GPU' if is_one else 'GPUs'} ({hardware.gpu_names(self.devices)})"
        else:
            kind = "CPU process" if is_one else "CPU processes"
        return f"{self.world_size} {kind}" + (f" on {self.nodes} nodes" if self.nodes > 1 else "")

    def share(self, decide: Callable[[], T]) -> T:
        """Run `decide` on rank zero, however long it takes, and give every rank its result.

        The first call brings up the other ranks.
        """
        if self.world_size == 1:
            decision = decide()
            if self.always_connect and not dist.is_initialized():
                self._connect()
            return decision
        if dist.is_initialized():
            return self._send(decide)
        if self.environment.creates_processes_externally or self.nodes > 1:
            self._gather_ranks()
            return self._send(decide)
        decision = decide()  # first, so that a mistake is found before any process is started
        self._gather_ranks()
        return self._send(lambda: decision)

    def _gather_ranks(self) -> None:
        if not self.environment.creates_processes_externally:
            self._start_ranks()
        self._connect()

    def _send(self, decide: Callable[[], T]) -> T:
        try:
            outcome = decide() if self.rank == 0 else None
        except BaseException as error:
            with contextlib.suppress(RuntimeError):  # the same signal may have ended the others
                self._broadcast(SystemExit(error.code if isinstance(error, Interrupted) else 1))
            raise
        shared: T | SystemExit = self._broadcast(outcome)
        if isinstance(shared, SystemExit):
            raise shared  # rank zero says why
        return shared

    def _broadcast(self, value: object) -> Any:
        self.wait_for_all()
        values = [value]
        dist.broadcast_object_list(values, 0, group=self._control)
        return values[0]

    def wait_for_all(self) -> None:
        """Wait beyond `strategy.timeout`, for work such as listing the data. A signal or a dead rank ends it."""
        if self.world_size == 1:
            return
        arrival = dist.all_reduce(torch.zeros(1), group=self._patient, async_op=True)
        assert arrival is not None
        while not arrival.is_completed():
            time.sleep(POLL_SECONDS)
        arrival.wait()

    def all_reduce_max(self, values: Sequence[int]) -> list[int]:
        """Return each value's maximum over the ranks, without a host sync."""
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
        for local_rank in range(1, self.per_node):
            self._children.append(
                start_child([*command_line(self.command), *sys.argv[1:]], LOCAL_RANK=str(local_rank))
            )
        threading.Thread(target=self._watch_children, daemon=True).start()

    def _connect(self) -> None:
        if self.world_size > 1 and "OMP_NUM_THREADS" not in os.environ:
            torch.set_num_threads(cores_per_rank(self.per_node))
        address = self.environment.main_address
        port = self.environment.main_port
        os.environ.update(MASTER_ADDR=address, MASTER_PORT=str(port))
        if self.nodes == 1 and sys.platform in LOOPBACK:
            os.environ.setdefault("GLOO_SOCKET_IFNAME", LOOPBACK[sys.platform])
        try:
            in_background(self._make_groups).result()  # inside torch, the main thread would handle no signal
        except (dist.DistStoreError, dist.DistNetworkError) as error:
            raise UserError(
                f"The {self.world_size} ranks could not meet at {address}:{port} ({str(error).splitlines()[0]}). "
                "Check that all were started; MASTER_ADDR and MASTER_PORT choose another place."
            ) from error

    def _make_groups(self) -> None:
        # torch for Windows has no NCCL.
        backend = "nccl" if self.accelerator == "cuda" and dist.is_nccl_available() else "gloo"
        with self._store_on_loopback():
            dist.init_process_group(backend, rank=self.rank, world_size=self.world_size, timeout=self.timeout)
        if backend != "gloo":
            self._control = dist.new_group(backend="gloo", timeout=self.timeout)
        self._patient = dist.new_group(backend="gloo", timeout=max(self.timeout, START_UP_WAIT))

    @contextlib.contextmanager
    def _store_on_loopback(self) -> Iterator[None]:
        """torch's store listens on every interface and asks for no password, even for the ranks of one machine.

        A process group shares a store that is open already. torchrun has opened its own.
        """
        address, port = self.environment.main_address, self.environment.main_port
        store = None
        if self.rank == 0 and address == "127.0.0.1" and sys.platform in LOOPBACK and not is_under_torchrun():
            with contextlib.suppress(OSError):  # torch then reports the port that is taken
                listener = socket.create_server((address, port), backlog=socket.SOMAXCONN).detach()
                store = dist.TCPStore(  # type: ignore[attr-defined]
                    address,
                    port,
                    None,
                    True,
                    wait_for_workers=False,
                    multi_tenant=True,
                    master_listen_fd=listener,
                )
        yield
        del store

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
            self.wait_for_all()  # nobody leaves while another rank still needs the store
            dist.destroy_process_group()
            for child in self._children:
                child.wait()
        self._kill_children()
