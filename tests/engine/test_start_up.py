"""What several ranks do before the first step: list the data once, wait for that, and divide the cores."""

import os
import pickle
from types import SimpleNamespace

import pytest
import torch

from taskzoo.core.data import DataModule
from taskzoo.core.items import Item
from taskzoo.datamodules.diffusion import DiffusionData
from taskzoo.datamodules.flow import FlowData
from taskzoo.datamodules.keypoints import KeypointData
from taskzoo.datamodules.sr import SuperResolutionData
from taskzoo.engine import build
from taskzoo.engine.config import tree
from taskzoo.engine.config.request import Request
from taskzoo.engine.configure import configure
from taskzoo.engine.distributed.listing import list_once, share_listing
from taskzoo.engine.run.failures import explain
from tests.datamodules.test_no_trained_sample_is_scored import folder, photos, word
from tests.flow_files import write_pair
from tests.runs import ROOT, TINY
from tests.slurm import srun, step, while_listing

SHORT = (*TINY, "trainer.max_steps=2", "trainer.limit_val_batches=1", "trainer.accelerator=cpu")
RANK_ONE = SimpleNamespace(
    rank=1, share=lambda decide: pickle.loads(pickle.dumps(decide())), wait_for_all=lambda: None
)


class OwnData(DataModule):
    def find(self):
        return {"train": [Item(f"{index}", f"{index}", ()) for index in range(40)]}


def check_reads_the_same(build_data):
    first, second = build_data(), build_data()
    first.prepare_training()
    second.listing = share_listing(RANK_ONE, first)
    assert (second.split_record(), second.describe()) == (first.split_record(), first.describe())
    for split in ("train", "val"):
        ours, theirs = (list(filter(torch.is_tensor, each.dataset(split)[0])) for each in (first, second))
        assert ours
        torch.testing.assert_close(ours, theirs, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("task", tree.options("task"))
def test_every_task_reads_the_same_samples_from_a_listing(task):
    settings = configure(Request.of("train", [f"task={task}", "preset=tiny"])).settings
    check_reads_the_same(lambda: build.build_data(settings))


def test_what_is_learnt_from_a_folder_is_in_the_listing(tmp_path):
    grey = folder(
        tmp_path / "grey", {f"{'ab'[number % 2]}/{word(number)}.png": number for number in range(8)}
    )
    for pair in range(3):
        write_pair(tmp_path / f"flow/{word(pair)}", "frame10.png", "frame11.png", "flow10.flo", seed=pair)
    check_reads_the_same(lambda: SuperResolutionData(root=grey, patch_size=4))
    check_reads_the_same(lambda: DiffusionData(root=grey, image_size=8, conditional=True))
    check_reads_the_same(lambda: KeypointData(root=grey, crop_size=64, any_heading="auto"))
    check_reads_the_same(lambda: FlowData(root=tmp_path / "flow"))


@pytest.mark.parametrize("base", [OwnData, SuperResolutionData])
def test_every_rank_lists_for_a_class_of_the_users(base):
    class Learning(base):
        def find(self):
            self.classes = ["cat"]
            return OwnData.find(self)

        def check(self, item):
            pass

        def review_split(self, listing):
            pass

        contents, places = DataModule.contents, DataModule.places

    first, second = Learning(), Learning()
    first.prepare_training()
    answers = iter([None, {}, share_listing(RANK_ONE, first)])  # the result, the URLs and the listing
    cluster = SimpleNamespace(rank=1, share=lambda _: next(answers), wait_for_all=lambda: None)
    list_once(cluster, second, second.prepare_training)
    assert second.classes == ["cat"] and second.items == first.items


def test_a_rank_that_lacks_the_listed_files_lists_for_itself(tmp_path):
    data = SuperResolutionData(root=photos(tmp_path, range(2)), patch_size=4)
    data.prepare_training()
    assert share_listing(RANK_ONE, data) == data.listing
    data.items["val"][0].files[0].unlink()
    assert share_listing(RANK_ONE, data) is None


@pytest.mark.slow
def test_a_scan_that_outlasts_the_timeout_is_waited_for_and_done_once(cli, tmp_path):
    patch = while_listing("print('LISTING', flush=True); time.sleep(10)")
    done = cli.run("train", *SHORT, "strategy.timeout=8", f"run_dir={tmp_path}", ranks=2, patch=patch)
    assert done.output.count("LISTING") == 1


@pytest.mark.slow
def test_a_users_task_trains_and_scores_on_two_ranks_that_each_list(cli, tmp_path):
    example = ("--config-dir", ROOT / "examples/denoise/conf", "trainer.accelerator=cpu")
    keys = ("task=denoise", f"data.root={photos(tmp_path / 'photos', range(6))}", "trainer.max_steps=2")
    options = {"ranks": 2, "patch": while_listing("print('LISTING', flush=True)")}
    trained = cli.run("train", *example, *keys, f"run_dir={tmp_path}/run", **options)
    scored = cli.run("eval", *example, f"weights={tmp_path}/run/checkpoints/last.ckpt", **options)
    assert trained.output.count("LISTING") == scored.output.count("LISTING") == 2
    assert scored.result["samples"] == trained.result["samples"]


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


def test_a_task_of_eight_cpus_gets_seven_workers(monkeypatch):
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
