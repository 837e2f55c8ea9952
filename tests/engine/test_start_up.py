"""What several ranks do before the first step: list the data once, wait for that, and divide the cores."""

import os
import threading
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from taskzoo.core.data import DataModule
from taskzoo.core.items import Item
from taskzoo.engine import build
from taskzoo.engine.config import tree
from taskzoo.engine.config.request import Request
from taskzoo.engine.configure import configure
from taskzoo.engine.distributed.listing import share_listing
from taskzoo.engine.run.failures import explain
from tests.runs import ROOT, TINY
from tests.slurm import srun, step, while_listing

SHORT = (*TINY, "trainer.max_steps=2", "trainer.limit_val_batches=1", "trainer.accelerator=cpu")
REGISTRY = {}


class OwnData(DataModule):
    """`also` stands for whatever a user's `find` does beside returning the items."""

    shared_labels = {}
    also = staticmethod(lambda data: None)

    def find(self):
        self.also(self)
        files = (self.root,) if self.root else ()
        return {"train": [Item(f"{index}", f"{index}", files) for index in range(40)]}


def listed(action, monkeypatch, **arguments):
    """Return the listing that another rank gets from a rank zero whose `find` also ran `action`."""
    monkeypatch.setattr(OwnData, "also", staticmethod(action))
    data = OwnData(**arguments)
    data.prepare_training()
    return received(data)


def received(data):
    return share_listing(SimpleNamespace(world_size=2, rank=1, share=lambda decide: decide()), data)


@pytest.mark.parametrize("task", tree.options("task"))
def test_every_task_reads_the_same_samples_from_a_listing(task):
    settings = configure(Request.of("train", [f"task={task}", "preset=tiny"])).settings
    first, second = build.build_data(settings), build.build_data(settings)
    first.prepare_training()
    assert received(first).restore(second)
    assert second.split_record() == first.split_record()
    for split in ("train", "val"):
        ours, theirs = (list(filter(torch.is_tensor, each.dataset(split)[1])) for each in (first, second))
        assert ours
        torch.testing.assert_close(ours, theirs, rtol=0, atol=0, equal_nan=True)


def test_any_attribute_that_listing_sets_arrives(monkeypatch):
    def action(data):
        data.classes = {"cat": np.arange(3)}
        data.reader = partial(data.load, train=True)

    data = OwnData()
    assert listed(action, monkeypatch).restore(data)
    assert data.classes["cat"].tolist() == [0, 1, 2] and len(data.items["train"]) == 36
    assert data.reader.func.__self__ is data


@pytest.mark.parametrize("kind", ["lock", "lambda", "memmap"])
def test_what_cannot_be_sent_is_listed_by_every_rank(kind, monkeypatch, tmp_path):
    values = {
        "lock": threading.Lock(),
        "lambda": lambda: 0,
        "memmap": np.memmap(tmp_path / "a", mode="w+", shape=4),
    }
    assert listed(lambda data: setattr(data, "held", [values[kind]]), monkeypatch) is None


@pytest.mark.parametrize("place", [REGISTRY, OwnData.shared_labels], ids=["module", "class"])
def test_listing_that_fills_a_variable_outside_the_object_is_repeated(place, monkeypatch):
    listing = listed(lambda _: place.update(cat=0), monkeypatch)
    place.clear()  # as in another process
    data = OwnData()
    assert not listing.restore(data) and not data.items


def test_listing_that_unpacked_files_on_another_node_is_repeated(monkeypatch, tmp_path):
    listing = listed(lambda data: data.root.touch(), monkeypatch, root=tmp_path / "unpacked")
    assert listing.restore(OwnData())
    (tmp_path / "unpacked").unlink()
    assert not listing.restore(OwnData())


def test_a_scan_that_outlasts_the_timeout_is_waited_for_and_done_once(cli, tmp_path):
    patch = while_listing("print('LISTING', flush=True); time.sleep(10)")
    done = cli.run("train", *SHORT, "strategy.timeout=8", f"run_dir={tmp_path}", ranks=2, patch=patch)
    assert done.output.count("LISTING") == 1


@pytest.mark.slow
def test_eval_and_predict_list_once(cli, tmp_path):
    weights = (
        f"weights={cli.run('train', *SHORT, f'run_dir={tmp_path}').run_dir / 'checkpoints' / 'last.ckpt'}"
    )
    patch = """
from taskzoo.core.data import DataModule
original = DataModule.settle_problems
DataModule.settle_problems = lambda data: (print("LISTING", flush=True), original(data))
"""
    inputs = [f"input={tmp_path / 'previews'}", f"output={tmp_path / 'out'}"]
    for command, arguments in (("eval", []), ("predict", inputs)):
        done = cli.run(command, weights, "trainer.accelerator=cpu", *arguments, ranks=2, patch=patch)
        assert done.output.count("LISTING") == 1


@pytest.mark.parametrize("signalled", ["both", "rank zero"])
def test_a_warning_during_the_scan_makes_every_task_exit_143(signalled, cli, tmp_path):
    note = f"open({str(tmp_path)!r} + '/pid' + os.environ['SLURM_PROCID'], 'w').write(str(os.getpid()))"
    other = f"os.kill(int(open({str(tmp_path / 'pid1')!r}).read()), signal.SIGUSR1); time.sleep(1)"
    patch = while_listing(f"{other if signalled == 'both' else 'pass'}; os.kill(os.getpid(), signal.SIGUSR1)")
    done = [task.wait(120) for task in srun(cli, step(2), "train", *SHORT, patch=patch + note)]
    assert [(each.codes, each.output) for each in done] == [([143], "")] * 2


def test_the_documented_script_gives_each_rank_its_workers(monkeypatch):
    script = (ROOT / "docs" / "scaling.md").read_text()
    assert "#SBATCH --nodes=2 --ntasks-per-node=4 --gpus-per-node=4 --cpus-per-task=8" in script
    monkeypatch.setattr(os, "environ", step(4, 4, CPUS_PER_TASK=8)[0])
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(8)))
    data = OwnData(num_workers="auto")
    data.prepare_training()
    strategy = SimpleNamespace(root_device=torch.device("cuda"))
    data.trainer = SimpleNamespace(
        strategy=strategy, num_devices=4, global_rank=0, world_size=8, accumulate_grad_batches=1
    )
    assert data.loader_for_steps(lambda: range(100)).num_workers == 7


def test_the_threads_follow_the_cpus_of_a_task(cli):
    patch = "import os, torch\nos.sched_getaffinity = lambda _: set(range(8))\n"
    patch += "torch.set_num_threads = lambda count: (print('THREADS', count, flush=True), os._exit(0))"
    task = step(4, 4, CPUS_PER_TASK=8)[0] | {"OMP_NUM_THREADS": None}
    assert "THREADS 8" in cli.run("train", *SHORT, env=task, patch=patch).output


@pytest.mark.parametrize(
    ("text", "advice"),
    [
        (
            "Gloo connectFullMesh failed with [pair.cc:144] Connection closed by peer [127.0.1.1]",
            "GLOO_SOCKET_IFNAME",
        ),
        (
            "NCCL error: Duplicate GPU detected : rank 1 and rank 0 both on CUDA device 7000",
            "--gpus-per-node",
        ),
    ],
)
def test_a_failure_to_connect_names_its_cause(text, advice):
    assert advice in explain(RuntimeError(text))
