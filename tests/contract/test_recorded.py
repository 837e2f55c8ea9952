"""A recorded run equals a plain one: bit for bit on the stand-in for CUDA graphs, and up to rounding on a GPU."""

import copy

import pytest
import torch

from taskzoo.core.data.samples import collate
from taskzoo.core.task.optional import as_in_a_run
from taskzoo.engine.fast.freezing import Unrecordable, refusing_host_work
from taskzoo.engine.fast.recording import record_steps
from taskzoo.models.adapters.spandrel import SpandrelNetwork
from tests import graph_stand_in
from tests.configs import settings_of, task_and_data
from tests.runs import TINY, column, distance, during_step, signal_in_step
from tests.sr_networks import NETWORKS

#: A change of phase in the third step. e4e's tiny preset adds a delta in each, and takes R1 only in the first.
PHASES = {"flow-unsupervised": ["task.visibility_from=2"]}
#: Keys under which `loss` runs code that no variant does.
OPTIONS = [
    ["task=sr", *(f"task.losses.{name}=1" for name in ("ms_ssim", "colour", "fft", "ldl"))],
    ["task=keypoints", "task.losses.sum=1", "task.log_lengths=true"],
    ["task=diffusion", "task.conditional=true", "task.min_snr=5", "task.prediction=v"],
    ["task=diffusion", "task.condition=image", "task.scale=2", "model=dit"],
    ["task=diffusion", "task.process=edm", "task.min_snr=5", "model=diffusers_unet"],
    ["task=flow", "task.loss=unsupervised", "task.visibility=consistency", "task.visibility_from=1"],
    ["task=flow", "model=flownets", "model.width=2", "task.losses.own={_target_: torch.nn.HuberLoss}"],
    ["task=inversion", "model=restyle_e4e", "model.passes=2"],
]
STRATEGIES = {
    "ddp": ["strategy=ddp"],
    "ddp_sharded": ["strategy=ddp_sharded"],
    "deepspeed2": ["strategy=deepspeed", "strategy.stage=2"],
}
#: By the last step, at least one before it has been replayed.
HAS_REPLAYED = during_step(4, "assert task.stepper.recorder.recordings")
ON_THE_STAND_IN = graph_stand_in.INSTALL + HAS_REPLAYED


def steps_of(task, batches):
    """Train without a Trainer, two micro-batches a step. Return all that was reported, and the last weights."""
    reported = []
    optimizer = torch.optim.SGD([each for each in task.parameters() if each.requires_grad], lr=1e-3)
    for index, batch in enumerate(batches):
        torch.manual_seed(index)
        task.stepper.set_phase(index // 2)
        (task.step_loss(batch) / 2).backward()
        reported.append(task.stepper.reported)
        if index % 2:
            optimizer.step()
            optimizer.zero_grad()
    return reported, task.state_dict()


def assert_replays_are_plain_steps(keys, folder, monkeypatch):
    graph_stand_in.install(monkeypatch.setattr)
    task, data = task_and_data(settings_of(*keys), folder)
    task.load_for("fit")
    samples = data.dataset("train")
    batches = [as_in_a_run(task, collate([samples[index], samples[index + 1]])) for index in range(6)]
    start = copy.deepcopy(task.state_dict())
    plain = copy.deepcopy(steps_of(task, batches))
    task.load_state_dict(start)
    record_steps(task)
    replays = graph_stand_in.Graph.replays
    torch.testing.assert_close(
        steps_of(task, batches), plain, atol=0, rtol=0, equal_nan=True, check_dtype=False
    )
    assert graph_stand_in.Graph.replays == replays + len(batches)
    assert len({float(each["loss"]) for each in plain[0]}) == len(batches)


def test_replays_are_plain_steps(contract_case, tiny, tmp_path, monkeypatch):
    assert_replays_are_plain_steps([*tiny, *PHASES.get(contract_case, ())], tmp_path, monkeypatch)


@pytest.mark.slow
@pytest.mark.parametrize("keys", OPTIONS, ids=" ".join)
def test_replays_are_plain_steps_under_other_options(keys, tmp_path, monkeypatch):
    assert_replays_are_plain_steps(["preset=tiny", *keys], tmp_path, monkeypatch)


@pytest.mark.slow
def test_replays_are_plain_steps_where_restyle_recomputes_its_passes(tmp_path, monkeypatch):
    monkeypatch.setattr("taskzoo.tasks.inversion.task.RECOMPUTED_SIDE", 1)
    keys = ["task=inversion", "preset=tiny", "model=restyle", "model.passes=2"]
    assert_replays_are_plain_steps(keys, tmp_path, monkeypatch)


def rehearse_spandrel():
    """On the simulated GPU: return why a step cannot be recorded, or None, before and after `prepare_for`."""
    import simcuda

    def wait(_cause):
        raise RuntimeError(graph_stand_in.WAITED)

    def set_mode(mode):
        simcuda.waited = wait if mode == "error" else lambda _: None

    torch.cuda.get_sync_debug_mode = lambda: 0
    torch.cuda.set_sync_debug_mode = set_mode
    image = torch.rand(2, 3, 32, 32, device="cuda")

    def refusal(model):
        model.cuda()(image)
        try:
            with refusing_host_work(list(model.modules()), image.device):
                model(image).sum().backward()
        except Unrecordable as error:
            return error.cause

    found = {"HAT, unprepared": refusal(SpandrelNetwork("HAT", arguments=NETWORKS["HAT"][0]))}
    for name, (arguments, _) in NETWORKS.items():
        model = SpandrelNetwork(name, arguments=arguments)
        model.prepare_for("fit")
        found[name] = refusal(model)
    return found


@pytest.mark.slow
def test_the_recommended_networks_of_spandrel_are_recorded_or_refused_as_the_manual_says(gpu):
    refused = {name: cause for name, cause in gpu.call(rehearse_spandrel).items() if cause}
    assert refused.keys() == {"HAT, unprepared", "Swin2SR", "ATD"}
    assert all(cause.endswith("makes the host wait for the GPU") for cause in refused.values())


@pytest.mark.slow
def test_a_block_that_builds_a_mask_compiles_whole_and_gives_spandrels_result():
    model = SpandrelNetwork("Swin2SR", arguments=NETWORKS["Swin2SR"][0]).eval()
    layer = [each for each in model.modules() if hasattr(each, "calculate_mask")][-1]
    tokens = torch.rand(1, 16 * 16, 30)
    theirs = layer(tokens, (16, 16))
    model.prepare_for("fit")
    assert layer.shift_size and layer.calculate_mask((16, 16)).any()
    assert torch.compile(layer, backend="eager", fullgraph=True)(tokens, (16, 16)).equal(theirs)


@pytest.fixture
def settings(contract_case, tiny):
    return [
        *(*tiny, *PHASES.get(contract_case, ()), "task.ema_decay=0.9", "trainer.sync_batchnorm=false"),
        *("data.batch_size=2", "data.global_batch_size=12", "data.num_workers=0", "trainer.max_steps=4"),
        *("trainer.val_check_interval=2", "trainer.limit_val_batches=1", "trainer.log_every_n_steps=1"),
    ]


def assert_same_run(ours, theirs, tolerance=0):
    assert distance(ours, theirs) <= tolerance
    for key in ("train/loss", "train/grad_norm", "val/loss"):
        assert column(ours, key) == pytest.approx(column(theirs, key), rel=10 * tolerance, abs=0)


@pytest.mark.slow
def test_a_recorded_run_that_is_resumed_is_the_plain_one(settings, cli, tmp_path):
    plain, parts = tmp_path / "plain", tmp_path / "parts"
    cli.run("train", *settings, "compile=false", f"run_dir={plain}")
    stopping = ON_THE_STAND_IN + signal_in_step(1)
    stopped = cli.start("train", *settings, "compile=graphs", f"run_dir={parts}", patch=stopping).wait()
    assert stopped.codes == [143], stopped.output
    cli.run("train", f"resume={parts}", patch=ON_THE_STAND_IN)
    assert_same_run(parts, plain)


@pytest.mark.slow
@pytest.mark.parametrize("strategy", STRATEGIES)
def test_a_recorded_run_on_two_ranks_is_the_plain_one(strategy, contract_case, settings, cli, tmp_path):
    if strategy != "ddp" and contract_case not in ("sr", "inversion-e4e"):
        pytest.skip("a strategy sees only gradients, so one task without a discriminator and one with it do")
    plain, recorded = tmp_path / "plain", tmp_path / "recorded"
    both = [*settings, *STRATEGIES[strategy]]
    cli.run("train", *both, "compile=false", f"run_dir={plain}", ranks=2)
    cli.run("train", *both, "compile=graphs", f"run_dir={recorded}", ranks=2, patch=ON_THE_STAND_IN)
    assert_same_run(recorded, plain)


@pytest.mark.gpu
@pytest.mark.parametrize(("ranks", "precision"), [(1, "32"), (1, "bf16"), (1, "16"), (2, "bf16")])
def test_real_graphs_train_as_compiled_blocks_do(ranks, precision, settings, cli, tmp_path):
    """Both runs have the same kernels, so they also draw the same dropout."""
    if torch.cuda.device_count() < ranks:
        pytest.skip(f"needs {ranks} GPU(s)")
    plain, parts = tmp_path / "plain", tmp_path / "parts"
    both = [*settings, "trainer.accelerator=gpu", f"precision={precision}", "trainer.deterministic=true"]
    cli.run("train", *both, "compile=true", f"run_dir={plain}", ranks=ranks)
    stopped = cli.start(
        "train", *both, "compile=graphs", f"run_dir={parts}", ranks=ranks, patch=signal_in_step(1)
    ).wait()
    assert stopped.codes == [143] * ranks, stopped.output
    cli.run("train", f"resume={parts}", ranks=ranks, patch=HAS_REPLAYED)
    assert_same_run(parts, plain, tolerance=1e-4)


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_real_graphs_hold_fused_kernels(cli, tmp_path):
    keys = [*TINY, "model.width=60", "model.heads=6", "model.window=8", "kernels=true"]
    keys.append("trainer.log_every_n_steps=1")
    cli.run("train", *keys, "compile=false", f"run_dir={tmp_path / 'plain'}")
    cli.run("train", *keys, "compile=graphs", f"run_dir={tmp_path / 'recorded'}", patch=HAS_REPLAYED)
    for key in ("train/loss", "train/grad_norm"):
        assert column(tmp_path / "recorded", key) == pytest.approx(column(tmp_path / "plain", key), rel=1e-2)
