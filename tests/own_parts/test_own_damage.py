"""A degradation of the user's own, named by `data.degradation._target_`."""

import pytest

import taskzoo
from taskzoo.engine import build
from taskzoo.errors import UserError
from tests.configs import settings_of
from tests.runs import distance, signal_in_step

TYPED = ("data.degradation._target_=parts.speckled", "data.degradation.strength=0.3")


@pytest.mark.parametrize(
    "keys",
    [
        TYPED,
        pytest.param(["data.degradation={_target_: parts.Speckle, strength: 0.3}"], marks=pytest.mark.slow),
        pytest.param(["experiment=speckle"], marks=pytest.mark.slow),
    ],
    ids=["function", "class", "experiment"],
)
def test_it_is_named_in_any_of_these_ways(keys, lab, small):
    lab(
        {
            "experiment/speckle": "# @package _global_\ndata: {degradation: {_target_: parts.Speckle, strength: 0.3}}"
        }
    )
    data = build.build_data(settings_of(*small, *keys, config_dirs=[lab.folder]))
    data.prepare_training()
    sample = data.load(data.items["val"][0], 0, train=False)
    assert float((sample.low - sample.high[:, ::2, ::2]).std()) == pytest.approx(0.3, rel=0.1)


@pytest.mark.slow
def test_a_run_resumes_exactly_and_its_files_cannot_name_the_code(lab, small, cli, tmp_path):
    option, whole, parts = lab({}), tmp_path / "whole", tmp_path / "parts"
    keys = [option, *small, *TYPED, "data.damage.clean_prob=0.2"]
    cli.run("train", *keys, f"run_dir={whole}")
    stopped = cli.start("train", *keys, "data.num_workers=1", f"run_dir={parts}", patch=signal_in_step(2))
    assert stopped.wait().codes == [143]
    assert f"type {TYPED[0]} yourself" in cli.fails("train", option, f"resume={parts}")
    for change in ("data.degradation.strength=0.1", "data.damage.clean_prob=0.5"):
        assert "cannot change it" in cli.fails("train", option, f"resume={parts}", TYPED[0], change)
    cli.run("train", option, f"resume={parts}", TYPED[0])
    assert distance(parts, whole) == 0

    last = whole / "checkpoints" / "last.ckpt"

    def damage_under(command, *typed):
        data = settings_of(f"weights={last}", *typed, command=command, config_dirs=[lab.folder]).data
        return data.get("degradation"), data.get("damage")["clean_prob"]

    for command in ("eval", "train"):
        with pytest.raises(UserError, match="may not name code to run"):
            damage_under(command)
        saved = {"_target_": "parts.speckled", "strength": 0.3}
        assert damage_under(command, TYPED[0]) == (saved, 0.2)
        assert damage_under(command, TYPED[0], "data.damage.video_prob=0.5") == (saved, 0.2)
        assert damage_under(command, "data.degradation=mild") == ("mild", None)
        other = {"_target_": "parts.Speckle"}
        assert damage_under(command, "data.degradation._target_=parts.Speckle") == (other, None)
    taskzoo.load_model(last)  # predicting runs no damage
