"""Synchronised BatchNorm on two simulated GPUs."""

import copy

import pytest
import torch
from torch import nn

from taskzoo.engine.distributed.batchnorm import SharedBatchNorm2d, synchronise_batchnorm
from taskzoo.errors import UserError
from tests.runs import column, distance
from tests.simulated import waits_by_step

#: With Adam's usual eps, a wrongly scaled gradient would not show.
KEYPOINTS = (
    *("task=keypoints", "preset=tiny", "precision=32", "optimizer.eps=1e-2", "optimizer.lr=2e-3"),
    *("scheduler.warmup=0", "data.global_batch_size=4", "data.batch_size=4"),
    *("trainer.max_steps=3", "trainer.val_check_interval=3", "trainer.limit_val_batches=1"),
)
#: A graph break raises. Inductor's kernels need a real GPU, so the traced graphs run as they are.
WHOLE_GRAPHS = """
import functools, torch
from torch._dynamo.backends.common import aot_autograd
from functorch.compile import make_boxed_func
from taskzoo.engine import blocks
def run(graph, _inputs):
    print("graph with", graph.code.count("all_reduce.default("), "collectives", flush=True)
    return make_boxed_func(graph)
torch.compile = functools.partial(torch.compile, backend=aot_autograd(fw_compiler=run), fullgraph=True)
blocks.compiling_obstacle = lambda _: None
"""


@pytest.fixture(scope="module")
def alone(gpu, tmp_path_factory):
    return gpu.run("train", *KEYPOINTS, f"run_dir={tmp_path_factory.mktemp('alone')}").run_dir


@pytest.mark.parametrize("compiled", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_two_gpus_match_one_and_never_wait(compiled, alone, gpu, tmp_path):
    run = tmp_path / "run"
    settings = [*KEYPOINTS, f"compile={compiled}", f"run_dir={run}"]
    done = gpu.run("train", *settings, ranks=2, patch=WHOLE_GRAPHS, waits=tmp_path / "waits")
    assert "2 GPUs" in done.output
    waits = waits_by_step(tmp_path / "waits")
    assert waits[1] and not waits[2]
    graphs = [line for line in done.output.splitlines() if line.startswith("graph with")]
    assert bool(graphs) == compiled and "graph with 0 collectives" not in graphs
    assert distance(run, alone) < 1e-5
    assert column(run, "train/grad_norm") == pytest.approx(column(alone, "train/grad_norm"), rel=1e-4)


@pytest.mark.slow
def test_the_comparison_fails_without_shared_statistics(alone, gpu, tmp_path):
    gpu.run("train", *KEYPOINTS, "trainer.sync_batchnorm=false", f"run_dir={tmp_path}", ranks=2)
    assert distance(tmp_path, alone) > 1e-5


def compare_with_torch(affine, momentum):
    """Return the bytes that our layer keeps for its backward pass, over those of its bf16 input."""
    torch.distributed.get_world_size = lambda: 1
    torch.distributed.all_reduce = lambda _: None
    torch.manual_seed(0)
    theirs = nn.BatchNorm2d(3, momentum=momentum, affine=affine)
    for parameter in theirs.parameters():
        nn.init.normal_(parameter)
    ours = SharedBatchNorm2d(3, momentum=momentum, affine=affine).cuda()
    ours.load_state_dict(theirs.state_dict())
    features, direction = 5 + torch.randn(2, 4, 3, 16, 16)
    results = []
    for layer, device in ((theirs, "cpu"), (ours, "cuda")):
        inputs = features.detach().to(device).requires_grad_()
        output = layer(inputs)
        gradients = torch.autograd.grad(output, [inputs, *layer.parameters()], direction.to(device))
        results.append([each.detach().cpu() for each in (output, *gradients, *layer.buffers())])
    torch.testing.assert_close(*results, atol=1e-3, rtol=1e-4)
    narrow = features.cuda().bfloat16().requires_grad_()
    kept = []
    with torch.autograd.graph.saved_tensors_hooks(lambda each: kept.append(each.nbytes), lambda _: None):
        ours(narrow)
    return sum(kept) / narrow.nbytes


@pytest.mark.parametrize(("affine", "momentum"), [(True, 0.1), (False, None)])
def test_the_gpu_layer_equals_torchs_and_keeps_only_its_input(affine, momentum, gpu):
    assert 1 <= gpu.call(compare_with_torch, affine, momentum) < 1.01


def test_other_kinds_of_batchnorm_are_shared_on_gpus_too():
    model = nn.Sequential(nn.BatchNorm2d(2), nn.Sequential(nn.BatchNorm1d(2)))
    synchronise_batchnorm(model, "cuda")
    assert type(model[0]) is SharedBatchNorm2d and type(model[1][0]) is nn.SyncBatchNorm


class Doubling(nn.BatchNorm2d):
    def forward(self, features):
        return 2 * super().forward(features)


def half_a_batch_against_the_whole(rank, rendezvous):
    from timm.layers import BatchNormAct2d

    torch.distributed.init_process_group("gloo", f"file://{rendezvous}", rank=rank, world_size=2)
    torch.manual_seed(0)
    whole = nn.Sequential(
        *(
            nn.Conv2d(3, 4, 3, bias=False),
            BatchNormAct2d(4, act_layer=nn.SiLU),
            nn.Conv2d(4, 4, 1),
            Doubling(4),
        ),
        *(nn.Tanh(), nn.Flatten(2), nn.BatchNorm1d(4, momentum=None)),
    ).double()
    images, direction = torch.randn(4, 3, 6, 6) * torch.arange(1, 5).view(4, 1, 1, 1), torch.randn(4, 4, 16)
    own = slice(rank, None, 2)
    halves = [copy.deepcopy(whole).float() for _ in range(2)]
    wanted = whole(images.double())
    wanted.backward(direction.double())
    for half, compiled in zip(halves, (False, True), strict=True):
        synchronise_batchnorm(half, "cpu")
        run = torch.compile(half[:4], backend="eager", fullgraph=True) if compiled else half[:4]
        output = half[4:](run(images[own]))
        output.backward(direction[own])
        for parameter in half.parameters():
            torch.distributed.all_reduce(parameter.grad)
        torch.testing.assert_close(
            [output, *half.buffers(), *(each.grad for each in half.parameters())],
            [wanted[own], *whole.buffers(), *(each.grad for each in whole.parameters())],
            atol=1e-5,
            rtol=1e-4,
            check_dtype=False,
        )


def test_subclasses_with_a_forward_of_their_own_match_one_process(cli, tmp_path):
    pytest.importorskip("timm")
    ranks = [
        cli.context.Process(
            target=half_a_batch_against_the_whole, args=(rank, tmp_path / "meet"), daemon=True
        )
        for rank in range(2)
    ]
    for rank in ranks:
        rank.start()
    for rank in ranks:
        rank.join(120)
    assert [rank.exitcode for rank in ranks] == [0, 0]


def test_a_subclass_that_computes_its_own_statistics_is_refused():
    class ByHand(nn.BatchNorm2d):
        def forward(self, features):
            return features - features.mean((0, 2, 3), keepdim=True)

    synchronise_batchnorm(model := nn.Sequential(ByHand(2)), "cpu")
    with pytest.raises(UserError, match="ByHand.*trainer.sync_batchnorm=false"):
        model(torch.randn(2, 2, 3, 3))
