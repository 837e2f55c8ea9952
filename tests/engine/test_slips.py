"""Ordinary slips in a config get a message or a warning that names the key."""

import logging
import math

import pytest
import torch

from taskzoo.core.schedules import MultiStepDecay, OneCycle
from taskzoo.engine import build, hardware, optimization
from taskzoo.engine.config import tree
from taskzoo.engine.plan import plan_batches, plan_timing
from taskzoo.errors import UserError, suggestion
from tests.configs import settings_of
from tests.runs import TINY, result

SECTIONS = [key for key, value in tree.compose("train", {}).config.items() if isinstance(value, dict)]


def planned(*arguments, samples=100, **options):
    settings = settings_of(*arguments, **options)
    build.build_data(settings)
    optimization.optimizer_factory(settings.optimizer)
    return optimization.build_schedule(settings, plan_timing(settings, plan_batches(settings, 1), samples))


@pytest.mark.parametrize("section", [each for each in SECTIONS if each not in tree.LISTS])
def test_a_section_that_is_typed_as_one_value(section):
    for typed in (f"{section}=null", f"{section}=3", f"{section}=[1]", f"~{section}"):
        with pytest.raises(UserError, match=section):
            planned(*TINY, typed)


@pytest.mark.slow
@pytest.mark.parametrize("section", SECTIONS)
def test_a_section_that_a_recipe_leaves_empty_or_sets_to_a_number(section, tmp_path):
    (tmp_path / "experiment").mkdir()
    for value in ("3",) if section in tree.LISTS else ("3", ""):
        (tmp_path / "experiment" / "mine.yaml").write_text(f"# @package _global_\n{section}: {value}")
        with pytest.raises(UserError, match=section):
            planned("experiment=mine", config_dirs=[tmp_path])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("strategy.timeout=inf", "strategy.timeout=inf must be a finite number"),
        ("optimizer.betas=[0.9]", r"optimizer.betas=\[0.9\] must be a list of at least 2"),
        ("optimizer=ranger optimizer.betas=[0.9,0.9,0.9]", "optimizer.betas=.* at most 2"),
        ("optimizer=sgd optimizer.momentum=9", "optimizer.momentum=9 must be less than 1"),
        ("scheduler.final_factor=-1", "scheduler.final_factor=-1 must be at least 0"),
        ("scheduler=step scheduler.every=1 scheduler.gamma=10 trainer.max_steps=400", "raise the rate"),
        ("+trainer.max_time=12:00", "trainer.max_time=12:00 must be a time above 0, as DD:HH:MM:SS"),
        ("+trainer.max_time={hour:1}", "trainer.max_time=.* must be a time"),
        ("trainer.devices=1000", "trainer.devices=1000 must be at most 256"),
        ("data.batch_size=1000000000", "at most 65536"),
        ("data.batch_size=60000 trainer.accumulate_grad_batches=60000", "global batch of 3,600,000,000"),
        ("task.scale=two", "task.scale=two must be a whole number"),
    ],
)
def test_a_value_out_of_range(arguments, message):
    with pytest.raises(UserError, match=message):
        planned(*TINY, *arguments.split())


def test_more_cpu_processes_than_a_machine_can_bear(monkeypatch):
    monkeypatch.setattr("os.cpu_count", lambda: 4)
    assert len(hardware.choose_devices(16, "cpu")) == 16
    with pytest.raises(UserError, match="trainer.devices=200"):
        hardware.choose_devices(200, "cpu")


def test_unusual_values_that_mean_something():
    adam = optimization.optimizer_factory(settings_of(*TINY, "optimizer.betas=[0,0.99]").optimizer)
    assert adam([torch.nn.Parameter(torch.ones(1))]).defaults["betas"] == (0, 0.99)
    schedule = planned(*TINY, "scheduler=onecycle", "scheduler.final_div_factor=inf", "trainer.max_steps=50")
    assert isinstance(schedule, OneCycle) and schedule.factor(49) == 0
    rising = MultiStepDecay([1], gamma=2)
    rising.bind(10, 1)
    assert rising.factor(5) == 2
    with pytest.raises(UserError, match="scheduler.div_factor"):
        OneCycle(div_factor=math.nan)


def test_a_users_class_may_state_ranges_and_take_nan(tmp_path):
    (tmp_path / "model").mkdir()
    (tmp_path / "model" / "mine.yaml").write_text(
        "_target_: ranged_model.make\nwidth: 4\nfill: .nan\nsizes: [1, 2]"
    )
    (tmp_path / "ranged_model.py").write_text(
        "from typing import Annotated\nfrom pydantic import Field\n"
        "def make(width: Annotated[int, Field(le=8)], fill: float, sizes: tuple[int]): return fill"
    )
    assert math.isnan(settings_of("model=mine", config_dirs=[tmp_path]).model.call())
    with pytest.raises(UserError, match="model.width=9 must be at most 8"):
        settings_of("model=mine", "model.width=9", config_dirs=[tmp_path]).model.call()


def test_a_share_of_less_than_one_validation_batch_scores_one(cli, tmp_path):
    done = cli.run(
        "train", *TINY, "trainer.max_steps=1", "trainer.limit_val_batches=0.01", f"run_dir={tmp_path}"
    )
    assert result(tmp_path)["samples"] == 1 and "one is scored" in done.output


@pytest.fixture
def warnings_of(caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("taskzoo"), "propagate", True)

    def warnings(arguments):
        planned(*arguments.split())
        return " ".join(each.getMessage() for each in caplog.records if each.levelno == logging.WARNING)

    return warnings


@pytest.mark.parametrize(
    ("arguments", "warning"),
    [
        # 0.01 + 0.99 * 99 / 1000, at the last step.
        (
            "scheduler.warmup=1000",
            "lasts 1,000 steps and the run only 100, so the rate gets no further than 0.108",
        ),
        ("scheduler.warmup=100%", "scheduler.warmup=100% lasts 100 steps"),
        ("scheduler.warmup=8ep", "lasts 104 steps"),
        (
            "scheduler=multistep scheduler.warmup=0 scheduler.milestones=[99,100,9ep]",
            " 100, 9ep of scheduler",
        ),
        ("scheduler=multistep scheduler.warmup=50 scheduler.milestones=[60]", "60 of scheduler.milestones"),
        ("scheduler=step", "scheduler.every=10ep"),
        ("scheduler=plateau", "scheduler.patience=10"),
        (
            "callbacks=early_stopping",
            "1 validation(s), so it ends before it reaches callbacks.early_stopping",
        ),
        ("checkpoint.keep_every=101", "checkpoint.keep_every=101"),
        ("+trainer.min_epochs=8", "trainer.min_epochs=8"),
    ],
)
def test_a_setting_that_cannot_take_effect_is_named(arguments, warning, warnings_of):
    assert warning in warnings_of(f"task=sr preset=tiny trainer.max_steps=100 {arguments}")


@pytest.mark.parametrize(
    "arguments",
    [
        *(f"task={task} preset={preset}" for task in tree.options("task") for preset in ("demo", "full")),
        "task=diffusion preset=full trainer.fast_dev_run=true",
        "task=sr preset=full trainer.max_steps=4",  # its milestones are shares of the run
        "task=sr trainer.max_steps=100 scheduler.warmup=99 checkpoint.keep_every=100",
    ],
)
def test_a_sound_recipe_gets_no_warning(arguments, warnings_of):
    assert warnings_of(arguments) == ""


def test_each_of_our_models_and_experiments_names_its_task():
    for group in ("model", "data", "experiment"):
        for option in tree.options(group):
            assert tree.task_of(group, option) in (*tree.options("task"), "none"), option
    for task in tree.options("task"):
        assert tree.task_of("model", tree.compose("train", {"task": task}).choices["model"]) == task


FLOW_MODELS = (
    "anything, cross_correlation, flownets, liteflow, maskflownet, pivnet, pwcnet, raft, raft_small, "
    "sea_raft_m, sea_raft_s"
)


@pytest.mark.parametrize(
    ("arguments", "advice"),
    [
        ("task=flow model=gma", f"Choose from: {FLOW_MODELS}."),
        ("model=gma experiment=flow_original", f"Choose from: {FLOW_MODELS}."),
        ("model=gma experiment=flow_original_pwcnet", f"Choose from: {FLOW_MODELS}."),
        ("task=flow model=lite_flow", "Did you mean liteflow?"),
        ("task=keypoints model=lite_flow", "Choose from: anything, hrnet, timm, timm_animals, vitpose."),
        ("task=diffusion model=unett", "Did you mean unet?"),
        ("task=keypoints experiment=sr_originl", "Did you mean keypoints_original?"),
        (
            "task=sr experiment=windy",
            "Choose from: sr_fast, sr_finetune, sr_microscopy, sr_noise2void, sr_original,",
        ),
        ("task=flow experiment=windy", "Did you mean winds?"),
        ("task=flow model=unet", "model=unet is for task=diffusion, but the task is flow."),
    ],
)
def test_suggestions_are_the_tasks_own(arguments, advice, tmp_path):
    files = {
        "model/anything": "_target_: torch.nn.Identity",
        "model/liteflow": "# @task flow\n_target_: torch.nn.Identity",
        "experiment/winds": "# @package _global_\ndefaults: [override /task: flow]",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / f"{name}.yaml").write_text(text)
    with pytest.raises(UserError) as error:
        settings_of(*arguments.split(), config_dirs=[tmp_path])
    assert advice in str(error.value)


@pytest.mark.parametrize(
    ("task", "setting"),
    [
        ("sr", "scale=3"),
        ("flow", "wind_conversion=windflow"),
        ("inversion", "car_crop=true"),
        ("diffusion", "image_size=64"),
    ],
)
def test_the_datas_copy_of_a_tasks_key_cannot_be_set_apart(task, setting):
    name = setting.partition("=")[0]
    with pytest.raises(UserError, match=f"Set task.{name} instead"):
        settings_of(f"task={task}", "preset=tiny", f"data.{setting}")
    both = settings_of(f"task={task}", "preset=tiny", f"data.{setting}", f"task.{setting}")
    assert both.data.get(name) == both.task.get(name)


@pytest.mark.parametrize(
    ("key", "advice"),
    [
        ("zzz", "with --cfg job."),
        ("task.foobar", "with --cfg job -p task."),
        ("task.guidence", "Did you mean task.guidance?"),
        ("optimizer.zzz", "optimizer.lr"),
    ],
)
def test_an_unknown_key_gets_a_short_answer(key, advice):
    with pytest.raises(UserError) as caught:
        settings_of("task=diffusion", f"{key}=1")
    assert advice in str(caught.value) and len(str(caught.value)) < 250


def test_a_long_list_of_options_is_cut():
    assert suggestion("?", map(str, range(100))).endswith(" and 80 more.")
