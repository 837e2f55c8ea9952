"""SLURM's job forms and torchrun's, with simulated variables on loopback."""

import os
import subprocess
import sys

import psutil
import pytest
import torch
import torch.distributed as dist

from taskzoo.core.data import workers
from taskzoo.engine.config.request import Request
from taskzoo.engine.configure import configure
from taskzoo.engine.distributed.cluster import Cluster
from taskzoo.engine.distributed.slurm import refuse_unworkable_job
from taskzoo.errors import UserError
from tests.runs import ROOT, TINY, column, distance
from tests.slurm import batch_script, srun, step

SHORT = (
    *TINY,
    "precision=32",
    "trainer.max_steps=2",
    "trainer.limit_val_batches=2",
    "trainer.accelerator=cpu",
)

pytestmark = pytest.mark.xdist_group("slurm")


@pytest.fixture
def place(monkeypatch):
    """`place(variables, *overrides)` gives the Cluster of one process, which connects to nobody."""
    monkeypatch.setattr("taskzoo.engine.run.console.only_errors", lambda: None)
    monkeypatch.setattr("pytorch_lightning.utilities.rank_zero_only.rank", 0)

    def place(variables, *overrides, gpus=0):
        monkeypatch.setattr(os, "environ", variables)
        monkeypatch.setattr(torch.cuda, "device_count", lambda: gpus)
        monkeypatch.setattr("taskzoo.engine.hardware.choose_accelerator", lambda _: "cuda" if gpus else "cpu")
        monkeypatch.setattr("taskzoo.engine.hardware.select_gpu", lambda _: None)
        request = Request.of("train", [*TINY, *overrides])
        refuse_unworkable_job(request)
        return Cluster(configure(request).settings, request)

    return place


@pytest.fixture(scope="module")
def two_devices(cli, tmp_path_factory):
    return cli.run("train", *SHORT, f"run_dir={tmp_path_factory.mktemp('two')}", ranks=2).run_dir


def finished(tasks):
    done = [task.wait() for task in tasks]
    assert [each.codes for each in done] == [[0]] * len(tasks), "\n".join(each.output for each in done)
    return done[0].output


@pytest.mark.parametrize(
    ("variables", "advice"),
    [(batch_script(4, NTASKS_PER_NODE=4), "Put srun in front"), (step(5, 3)[0], "--ntasks-per-node")],
    ids=["no srun", "uneven"],
)
def test_a_job_that_cannot_work_is_refused_before_torch_is_imported(variables, advice, tmp_path):
    program = "import sys; sys.modules['torch'] = None; from taskzoo.cli.train import main; main()"
    command = [sys.executable, "-c", program, *SHORT]
    done = subprocess.run(command, env=os.environ | variables, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 1 and advice in done.stderr and "Traceback" not in done.stderr, done.stderr


def test_a_sweep_is_refused_in_several_tasks(cli, tmp_path):
    message = cli.fails("train", "-m", *SHORT, "seed=0,1", f"run_dir={tmp_path / 'sweep'}", env=step(2)[0])
    assert "Ask for one task" in message and not (tmp_path / "sweep").exists()


@pytest.mark.slow
def test_without_srun_the_keys_may_ask_for_one_task(place, cli, tmp_path):
    assert place(batch_script(4), "trainer.devices=4").world_size == 4
    with pytest.raises(UserError, match="trainer.num_nodes=1"):  # or the second node would idle unnoticed
        place(batch_script(8, nodes=2), "trainer.devices=4")
    assert place(batch_script(8, nodes=2), "trainer.devices=4", "trainer.num_nodes=1").world_size == 4
    done = cli.run("train", *SHORT, "trainer.devices=1", env=batch_script(4))  # which Lightning refuses
    assert "1 CPU process" in done.output


@pytest.mark.parametrize(
    "variables",
    [batch_script(1), step(1)[0], step(1, NTASKS=4)[0], batch_script(4, JOB_NAME="interactive")],
    ids=["sbatch", "srun", "srun -n1 in a larger job", "salloc"],
)
def test_one_task_starts_its_own_ranks(variables, place):
    assert place(variables).world_size == 1
    cluster = place(variables, "trainer.devices=3")
    assert (cluster.world_size, cluster.environment.creates_processes_externally) == (3, False)


def test_a_shell_from_srun_pty_runs_its_commands_once(place, monkeypatch):
    task = step(4, JOB_NAME="bash", PTY_PORT=4242, TASK_PID=os.getppid())[0]
    monkeypatch.setattr(psutil.Process, "terminal", lambda _: "/dev/pts/3")
    assert place(task).world_size == 1
    monkeypatch.setattr(psutil.Process, "terminal", lambda _: None)  # a task of an srun in that shell
    assert place(task).world_size == 4


@pytest.mark.parametrize("name", ["bash", "interactive"])
def test_the_name_of_a_job_changes_no_rank(name, place):
    assert [place(task).rank for task in step(2, 2, JOB_NAME=name)] == [0, 1, 2, 3]


def test_a_small_step_in_an_interactive_job_trains_as_two_devices(two_devices, cli, tmp_path):
    tasks = step(2, JOB_NAME="bash", NTASKS_PER_NODE=4)
    assert "2 CPU processes" in finished(srun(cli, tasks, "train", *SHORT, cwd=tmp_path))
    (folder,) = (tmp_path / "runs" / "sr").iterdir()
    assert distance(folder, two_devices) == 0


def test_two_nodes_share_one_folder_and_train_as_two_devices(two_devices, cli, tmp_path):
    assert "on 2 nodes" in finished(srun(cli, step(1, 1), "train", *SHORT, cwd=tmp_path))
    (folder,) = (tmp_path / "runs" / "sr").iterdir()
    assert distance(folder, two_devices) == 0
    assert column(folder, "val/psnr") == column(two_devices, "val/psnr")


def test_a_step_is_counted_and_found_by_its_own_variables(place):
    def of_step(number):
        task = step(2, 2, NTASKS_PER_NODE=4, NNODES=3, NODELIST="gpu[07-09]")[3]
        del task["MASTER_PORT"]
        return place(task | {"SLURM_STEP_NODELIST": "gpu[08-09]", "SLURM_STEP_ID": str(number)})

    cluster = of_step(0)
    assert (cluster.nodes, cluster.per_node, cluster.rank, cluster.local_rank) == (2, 2, 3, 1)
    assert cluster.environment.main_address == "gpu08"
    assert cluster.environment.main_port != of_step(1).environment.main_port


def test_tasks_that_are_dealt_out_in_turn_keep_their_ranks(place):
    task = step(2, 2)[1] | {"SLURM_NODEID": "1", "SLURM_LOCALID": "0"}  # --distribution=cyclic
    assert place(task).rank == 1


@pytest.mark.parametrize(("counts", "words"), [((5, 3), r"5 \+ 3"), ((3, 3, 2), r"3 \+ 3 \+ 2")])
def test_uneven_nodes_are_refused_by_every_task(counts, words, place):
    for task in (step(*counts)[0], step(*counts)[-1]):
        with pytest.raises(UserError, match=f"8 tasks as {words}.*--ntasks-per-node"):
            place(task)


def test_uneven_nodes_of_torchrun_are_refused(place):
    variables = {"TORCHELASTIC_RUN_ID": "7", "WORLD_SIZE": "6", "GROUP_WORLD_SIZE": "2"}
    with pytest.raises(UserError, match="the same --nproc-per-node"):
        place(variables | {"LOCAL_WORLD_SIZE": "2"})


def test_a_task_that_sees_one_gpu_uses_it(place):
    clusters = [place(task, gpus=1) for task in step(4, GPUS_PER_TASK=1)]
    assert [(each.rank, str(each.device)) for each in clusters] == [(rank, "cuda:0") for rank in range(4)]
    assert str(place(step(4)[3], gpus=4).device) == "cuda:3"
    with pytest.raises(UserError, match="see 2 GPU.*--ntasks-per-node"):
        place(step(4)[0], gpus=2)


def test_the_first_line_names_the_gpus(place, monkeypatch):
    monkeypatch.setattr("taskzoo.engine.hardware.gpu_names", lambda indices: f"cards {indices}")
    assert place({}, "trainer.devices=[2]", gpus=4).in_words() == "1 GPU (cards [2])"
    assert place(step(2, 2)[0], gpus=1).in_words() == "4 GPUs (cards [0]) on 2 nodes"


@pytest.mark.slow
@pytest.mark.parametrize("strategy", ["ddp", "deepspeed"])
def test_tasks_with_one_simulated_gpu_each_train_as_two_devices(strategy, two_devices, shared, tmp_path):
    tool = shared / "tools" / "simulated_gpu" / "run.py"
    arguments = [*SHORT[:-1], "logger=none", f"strategy={strategy}", f"run_dir={tmp_path}"]
    command = [sys.executable, tool, ROOT / "scripts" / "train.py", *arguments]
    tasks = [
        # The tool stands in for NCCL where it finds WORLD_SIZE.
        subprocess.Popen(command, env=os.environ | task | {"WORLD_SIZE": "2"})
        for task in step(2, GPUS_PER_TASK=1)
    ]
    assert [task.wait() for task in tasks] == [0, 0]
    assert column(tmp_path, "val/psnr") == pytest.approx(column(two_devices, "val/psnr"), abs=1e-4)


@pytest.mark.parametrize(
    ("variables", "bound_to", "ranks", "cores"),
    [
        (step(4, 4, CPUS_PER_TASK=8)[5], 8, 4, 8),  # the documented script
        (step(4, 4, CPUS_PER_TASK=8)[5], 128, 4, 8),  # on a cluster that binds nothing
        (step(4, CPUS_PER_TASK=8)[0], 8, 1, 8),  # --gpus-per-task=1
        (step(4, CPUS_ON_NODE=32)[0], 8, 4, 8),  # --cpus-per-gpu
        (step(4, CPUS_ON_NODE=32)[0], 32, 4, 8),
        (step(1, 1, CPUS_PER_TASK=32)[0], 32, 4, 8),  # srun torchrun
        (batch_script(1, CPUS_PER_TASK=32, CPUS_ON_NODE=32), 128, 4, 8),
        (batch_script(4, CPUS_PER_TASK=8, CPUS_ON_NODE=32), 32, 4, 8),
        ({}, 32, 4, 8),
        ({}, 2, 4, 1),
    ],
)
def test_a_rank_gets_its_share_of_the_cores(variables, bound_to, ranks, cores, monkeypatch):
    monkeypatch.setattr(os, "environ", variables)
    monkeypatch.setattr(workers, "cores", lambda: bound_to)
    assert workers.cores_per_rank(ranks) == cores


def test_gpus_use_gloo_where_torch_has_no_nccl(place, monkeypatch):
    backends = []
    cluster = place(step(2)[0], gpus=2)
    monkeypatch.setattr(dist, "is_nccl_available", lambda: False)
    monkeypatch.setattr(dist, "init_process_group", lambda backend, **_: backends.append(backend))
    monkeypatch.setattr(dist, "new_group", lambda **_: None)
    monkeypatch.setattr(torch, "set_num_threads", lambda _: None)
    cluster._connect()
    assert backends == ["gloo"]


def test_the_ranks_of_one_machine_listen_only_on_loopback(cli):
    patch = """
import os, psutil, torch.distributed as dist
original = dist.init_process_group
def connect(*arguments, **options):
    original(*arguments, **options)
    print({each.laddr.ip for each in psutil.Process().net_connections() if each.status == "LISTEN"}, flush=True)
    os._exit(0)
dist.init_process_group = connect
"""
    assert cli.run("train", *SHORT, "strategy=ddp", patch=patch).output.endswith("\n{'127.0.0.1'}\n")


def test_ranks_that_never_come_are_named_as_the_cause(cli):
    message = cli.fails("train", *SHORT, "strategy.timeout=1", env=step(2)[0])
    assert "The 2 ranks could not meet at 127.0.0.1" in message and "resume" not in message


@pytest.mark.parametrize("rank", [0, 1])
def test_a_task_that_waits_for_the_others_still_answers_a_signal(rank, cli):
    patch = """
import os, signal, threading, torch.distributed as dist
original = dist.init_process_group
def connect(*arguments, **options):
    threading.Timer(0.5, os.kill, [os.getpid(), signal.SIGUSR1]).start()
    original(*arguments, **options)
dist.init_process_group = connect
"""
    done = cli.start("train", *SHORT, env=step(2)[rank], patch=patch).wait(60)
    assert (done.codes, done.output) == ([143], "")
