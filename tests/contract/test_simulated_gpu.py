"""Every model in conf/model, with its task, goes down the CUDA paths. A simulated GPU is not a GPU."""

import pytest
import torch

from taskzoo.engine.config import tree
from tests.contract.variants.keypoints import TINY_ANIMALS, TINY_TIMM, TINY_VITPOSE
from tests.flow_files import TINY_PIVNET, TINY_PYRAMID
from tests.runs import column, distance, picture_distance, signal_in_step
from tests.simulated import waits_by_step
from tests.sr_networks import keys_for

#: Each network that is not a task's default: its task, and the keys that make it tiny. None if no task trains it.
OTHER_NETWORKS = {
    "FlowNetS": ("flow", "model.width=2"),
    "PWCNet": ("flow", *TINY_PYRAMID),
    "MaskFlowNet": ("flow", *TINY_PYRAMID),
    "SEARAFT": ("flow",),
    "PIVNet": ("flow", *TINY_PIVNET),
    "CrossCorrelation": None,
    "E4E": ("inversion",),
    "ReStyle": ("inversion", "model.passes=2"),
    "TimmHeatmaps": ("keypoints", *TINY_TIMM, "task.losses.kl=1"),
    "TimmAnimals": ("keypoints", *TINY_ANIMALS),
    "ViTPose": ("keypoints", *TINY_VITPOSE),
    "DiT": ("diffusion", "task.process=flow"),
    "DiffusersUNet": ("diffusion", "task.process=edm"),
    "SpandrelNetwork": ("sr",),
    "RestorationUNet": ("sr", "model.widths=[4,8]"),
}
#: Further keys, where the options of one network need different ones.
OPTION_KEYS = {name.lower(): keys_for(name) for name in ("SPAN", "RealPLKSR", "ESRGAN", "HAT", "DAT")} | {
    "compact": [*keys_for("Compact"), "task.losses.gan=0.1"],
    "spandrel": keys_for("Swin2SR"),
}
#: spandrel's own file copies a constant from the CPU in every step. docs/tasks/sr.md says so.
KNOWN_WAITS = ("blocking copy to the GPU at Swin2SR.py",)


def network_of(**choices):
    return tree.compose("train", choices).config["model"]["_target_"].rpartition(".")[2]


def models():
    """`make test` runs the first option of each task's default network, and resumes only that of sr."""
    known = {network_of(task=task): (task,) for task in tree.options("task")} | OTHER_NETWORKS
    seen = set(OTHER_NETWORKS)
    for model in sorted(tree.options("model")):
        network = network_of(model=model)
        assert network in known, f"Add {network} to OTHER_NETWORKS."
        if known[network]:
            task, *keys = known[network]
            keys += OPTION_KEYS.get(model, [])
            keys, name = [f"model={model}", *keys], f"{task}-{model}"
            if network not in seen and task != "sr":
                yield pytest.param(task, keys, False, id=f"{name}-unbroken")
            marks = [pytest.mark.slow] if network in seen or task != "sr" else []
            yield pytest.param(task, keys, True, id=name, marks=marks)
        seen.add(network)


@pytest.mark.parametrize(("contract_case", "model", "resumes"), list(models()), indirect=["contract_case"])
def test_a_model_trains_resumes_evaluates_and_predicts(
    task, model, resumes, predict_arguments, gpu, cli, tmp_path
):
    mode = ["precision=bf16", "trainer.deterministic=true", "data.val_batch_size=2"]
    settings = [f"task={task}", "preset=tiny", *model, *mode, "trainer.max_steps=4", "task.ema_decay=0.9"]
    settings += ["data.batch_size=2", "data.global_batch_size=2", "trainer.gradient_clip_val=1"]
    settings += ["trainer.val_check_interval=4", "trainer.limit_val_batches=1"]
    whole = tmp_path / "whole"
    parts = tmp_path / "parts"

    done = gpu.run("train", *settings, f"run_dir={whole}", waits=tmp_path / "waits")
    assert "1 GPU" in done.output.splitlines()[0]
    waits = waits_by_step(tmp_path / "waits")
    assert waits[1], "the first step is logged, which has to wait"
    assert [each for each in waits[2] | waits[3] if not each.startswith(KNOWN_WAITS)] == []

    if resumes:
        stopped = gpu.start("train", *settings, f"run_dir={parts}", patch=signal_in_step(2)).wait()
        assert stopped.codes == [143], stopped.output
        gpu.run("train", f"resume={parts}")
        assert distance(parts, whole) == 0
        assert column(parts, "val/loss") == column(whole, "val/loss")

    weights = whole / "checkpoints" / "last.ckpt"
    places = set()
    torch.load(weights, map_location=lambda storage, place: places.add(place) or storage)
    assert places == {"cpu"}

    scored = gpu.run("eval", f"weights={weights}", *mode, "trainer.limit_val_batches=1")
    assert scored.result["metrics"]["loss"] == pytest.approx(done.result["metrics"]["loss"], rel=0.02)
    output = tmp_path / "output"
    predicted = gpu.run("predict", f"weights={weights}", *mode, *predict_arguments, f"output={output}")
    assert "1 GPU" in predicted.output.splitlines()[0]
    on_cpu = [f"weights={weights}", *mode, *predict_arguments, "trainer.accelerator=cpu"]
    cli.run("predict", *on_cpu, f"output={tmp_path / 'cpu'}")
    assert picture_distance(output, tmp_path / "cpu") < 1
