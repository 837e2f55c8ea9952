"""What fine-tuning and `eval` take from flow's and super-resolution's weights."""

import pytest

from taskzoo.core.checkpoint import Description, Part
from taskzoo.engine.config.request import Request
from taskzoo.engine.configure import new_draft


def config_from(name, task, data, *arguments, command="train"):
    saved = Description(task=Part(name=name, args=task), data=Part(name=name, args=data))
    return new_draft(Request.of(command, ["weights=file", "data.root=folder", *arguments], []), saved).config


@pytest.mark.parametrize(("recipe", "frame_scale"), [([], 0.25), (["experiment=flow_sea_raft_spring"], 0.5)])
def test_flow_is_fine_tuned_as_it_was_run_unless_a_recipe_says(recipe, frame_scale):
    task = {"iterations": 3, "frame_scale": 0.25, "tile": 256}
    config = config_from("flow", task, {"variable": "T", "scale_input": 0.5, "crop_size": 9}, *recipe)
    assert [config["task"][key] for key in task] == [3, frame_scale, 256]
    assert (config["data"]["variable"], config["data"]["scale_input"]) == ("T", 0.5)
    assert config["data"]["crop_size"] != 9


def test_a_restorer_is_fine_tuned_on_its_own_damage():
    data = config_from("sr", {"scale": 1}, {"degradation": "noise", "noise_sigma": 50.0})["data"]
    assert (data["degradation"], data["noise_sigma"]) == ("noise", 50)


@pytest.mark.parametrize("command", ["eval", "train"])
def test_another_degradation_drops_the_runs_sharpening(command):
    def sharpens(*arguments):
        saved = {"degradation": "real", "sharpen": True}
        return config_from("sr", {}, saved, *arguments, command=command)["data"]["sharpen"]

    assert sharpens() and sharpens("data.degradation=bicubic", "data.sharpen=true")
    assert not sharpens("data.degradation=bicubic")
