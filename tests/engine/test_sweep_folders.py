"""A repeated sweep finds each job's folder by its values."""

import pytest

from taskzoo.commands.sweep.folders import JOB_FILE, job_folder
from taskzoo.commands.sweep.launch import _sweep_folder
from taskzoo.engine.config.request import Request
from taskzoo.errors import UserError
from tests.runs import TINY, contents


def launch(sweep, sweep_id, jobs, shared=None):
    """Do what a sweep does to its folder, and return the jobs' folder names."""
    shared = shared or {}
    names = []
    for number, values in enumerate(jobs):
        label = ",".join(f"{key}={value}" for key, value in values.items())
        run = job_folder(sweep, number, label, values, shared, sweep_id)
        run.write(JOB_FILE, {"job": number, "sweep": sweep_id, "values": values})
        run.write("overrides.yaml", [f"{key}={value}" for key, value in (shared | values).items()])
        names.append(run.path.name)
    return names


def test_values_may_be_removed_added_and_reordered(tmp_path):
    first = launch(tmp_path, "a", [{"lr": 0.1}, {"lr": 0.2}, {"lr": 0.3}])
    second = launch(tmp_path, "b", [{"lr": 0.3}, {"lr": 0.4}, {"lr": 0.2}])
    assert second == [first[2], "1_lr=0.4", first[1]]


def test_a_key_may_go_from_swept_to_single_and_back(tmp_path):
    first = launch(tmp_path, "a", [{"lr": lr, "seed": seed} for lr in (0.1, 0.2) for seed in (0, 1)])
    assert launch(tmp_path, "b", [{"seed": 0}, {"seed": 1}], {"lr": 0.2}) == first[2:]
    third = launch(tmp_path, "c", [{"lr": 0.2, "seed": 1}, {"lr": 0.3, "seed": 1}])
    assert third == [first[3], "1_lr=0.3,seed=1"]


def test_equal_values_keep_a_folder_each(tmp_path):
    jobs = [{"seed": 0}, {"seed": 0}]
    assert launch(tmp_path, "a", jobs) == launch(tmp_path, "b", jobs) == ["0_seed=0", "1_seed=0"]


def test_other_values_with_the_same_label_get_another_folder(tmp_path):
    long = "é" * 200
    first, second = (launch(tmp_path, end, [{"root": long + end}]) for end in "ab")
    assert first != second


@pytest.mark.parametrize("resume", [[], ["resume=auto"]])
def test_a_users_own_summary_is_not_replaced(resume, tmp_path, monkeypatch):
    monkeypatch.setenv("SWEEPS", str(tmp_path))
    request = Request.of("train", ["run_dir=${oc.env:SWEEPS}", *resume], ())
    assert _sweep_folder(request) == tmp_path
    (tmp_path / "summary.csv").write_text("mine")
    with pytest.raises(UserError, match="holds summary.csv"):
        _sweep_folder(request)


@pytest.mark.slow
def test_a_swept_variable_stays_unresolved(cli, tmp_path):
    rates = "optimizer.lr='${oc.decode:${oc.env:RATE}}',1e-3"
    sweep = ("-m", *TINY, "trainer.max_steps=1", rates, f"run_dir={tmp_path}")
    cli.run("train", *sweep, env={"RATE": "0.00123456"})
    records = {name: data for name, data in contents(tmp_path).items() if name.endswith((".json", ".yaml"))}
    assert len(records) > 8 and not [
        name for name in records if b"0.00123456" in name.encode() + records[name]
    ]
