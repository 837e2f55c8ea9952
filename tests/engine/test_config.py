"""From command lines to configs, and the messages for mistakes."""

import subprocess
import sys

import pytest
import torch
import yaml

from taskzoo.engine import build, hardware, optimization
from taskzoo.engine.config import tree
from taskzoo.engine.config.nested import contains, leaves
from taskzoo.engine.config.request import Request
from taskzoo.engine.config.resume import newly_typed
from taskzoo.engine.plan import Batching, plan_batches, plan_timing
from taskzoo.errors import UserError, import_extra
from tests.configs import settings_of
from tests.runs import TINY, result, script


def all_options():
    tasks = tree.options("task")
    yield from ([f"task={task}", f"preset={preset}"] for task in tasks for preset in ("demo", "tiny", "full"))
    for group in ("experiment", "strategy", "logger", "callbacks"):
        yield from ([f"{group}={option}"] for option in tree.options(group))
    for group in ("optimizer", "scheduler"):
        options = tree.options(group)
        yield from (
            [f"task={tasks[index % len(tasks)]}", f"{group}={option}"] for index, option in enumerate(options)
        )
    for experiment in tree.options("experiment"):
        arguments = [f"experiment={experiment}", "optimizer=sgd", "scheduler=cosine"]
        yield pytest.param(arguments, marks=[] if experiment.endswith("_original") else [pytest.mark.slow])


@pytest.mark.parametrize("arguments", list(all_options()), ids=" ".join)
def test_every_option_composes_and_fits_its_class(arguments):
    settings = settings_of(*arguments)
    for component in (settings.task, settings.model, *settings.logger):
        component.without(*(name for name, value in component.arguments.items() if value is None)).check()
    build.build_data(settings)
    optimizer = optimization.optimizer_factory(settings.optimizer)([torch.nn.Parameter(torch.ones(1))])
    assert isinstance(optimizer, torch.optim.Optimizer)
    optimization.build_schedule(settings, plan_timing(settings, plan_batches(settings, 1), 1000))


@pytest.mark.parametrize("group", ["task", "demo", "tiny", "experiment", "experiment_demo"])
def test_no_key_of_our_own_recipes_is_dropped(group):
    """Keys that a class lacks are dropped as written for another, which would hide a slip in these files."""
    for option in tree.options(group):
        written = yaml.safe_load((tree.ROOT / group / f"{option}.yaml").read_text())
        chosen = [f"task={option}", f"preset={group.replace('task', 'full')}"]
        dropped = {key for key, _ in leaves(written)} - {"defaults"}
        # A preset also sizes the task's other networks.
        others = tree.options_for("model", option) if group in ("demo", "tiny") else []
        experiment = [f"experiment={option}", "preset=full" if group == "experiment" else "preset=demo"]
        first = experiment if group.startswith("experiment") else chosen
        for arguments in (first, *([*chosen, f"model={model}"] for model in others)):
            if dropped:
                config = settings_of(*arguments).as_config()
                dropped = {key for key in dropped if not contains(config, key)}
        assert not dropped, option


def test_settings_cannot_be_changed():
    settings = settings_of(*TINY)
    with pytest.raises(ValueError, match="frozen"):
        settings.trainer.max_steps = 1
    settings.task.arguments["losses"]["l1"] = 5
    settings.as_config()["seed"] = 5
    assert (settings.task.get("losses")["l1"], settings.as_config()["seed"]) == (1, 0)


@pytest.mark.parametrize(
    ("arguments", "preset"),
    [
        ([], "demo"),
        (["trainer.devices=4"], "demo"),
        (["data.root=x"], "full"),
        (["model=swinir"], "full"),
        (["experiment=sr_original"], "full"),
        (["data.root=x", "preset=demo"], "demo"),
    ],
)
def test_the_preset_follows_what_was_given(arguments, preset):
    settings = settings_of(*arguments)
    assert (settings.preset, settings.model.get("width") == 60) == (preset, preset == "full")


@pytest.mark.parametrize(
    ("arguments", "devices", "batching"),
    [
        ([], 1, Batching(16, 4, 64)),
        ([], 8, Batching(8, 1, 64)),
        (["data.batch_size=4"], 2, Batching(4, 1, 8)),
        (["data.batch_size=5", "data.global_batch_size=24"], 2, Batching(4, 3, 24)),
        (["trainer.accumulate_grad_batches=3"], 2, Batching(16, 3, 96)),
    ],
)
def test_batch_sizes(arguments, devices, batching):
    assert plan_batches(settings_of("preset=full", *arguments), devices) == batching


def test_a_typed_length_replaces_the_recipes():
    settings = settings_of("preset=full", "trainer.max_epochs=3", "trainer.val_check_interval=0.5ep")
    plan = plan_timing(settings, plan_batches(settings, 1), samples=250)
    assert (plan.steps_per_epoch, plan.max_steps, plan.validate_every) == (4, 12, 2)


@pytest.mark.parametrize(
    "name",
    ["a b", "[2020] é", "x=1,y=2", "it's", '"q"', "${HOME}", "2024", "null", "a\\", "(1)#", "照片", "???"],
)
def test_a_path_needs_only_the_shells_quoting(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / name).mkdir()
    config = settings_of(f"data.root={name}", f"run_dir={tmp_path}/new {name}").as_config()
    assert (config["data"]["root"], config["run_dir"]) == (str(tmp_path / name), f"{tmp_path}/new {name}")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("trainer.devcies=4", "Did you mean trainer.devices?"),
        ("+trainer.devcies=4", "Did you mean trainer.devices?"),
        ("+sead=1", "Did you mean seed?"),
        ("+model.widht=4", "Did you mean model.width?"),
        ("batch_size=4", "Did you mean data.batch_size?"),
        ("optimizer=admaw", "Did you mean adamw?"),
        ("task=srr", "Did you mean sr?"),
        ("precision=8", "Choose auto, 32, bf16 or 16"),
        ("optimizer.lr=fast", "optimizer.lr=fast must be a number"),
        ("optimizer.lr=1e-3,1e-4", "Add -m"),
        ("data.batch_size=0", "at least 1"),
        ("+trainer.precision=16", "Use precision="),
        ("trainer.devices=3", "data.global_batch_size=9"),
        ("data.root=missing", "missing does not exist"),
        ("data.root=.", "holds no data"),
        ("preset=full", "No data was given"),
        ("weights=missing.pth", "missing.pth"),
        ("experiment=sr_original", "from_scratch=true"),
        ("task.scale=3 model.tail=nearest+conv", "[2, 4] only"),
        ("strategy=deepspeed precision=16", "cannot work"),
        ("strategy=deepspeed optimizer=ranger", "cannot work"),
        ("strategy=deepspeed strategy.stage=3 compile=true", "compile=true"),
        ("strategy.stage=3", "not a key of strategy=auto"),
        ("hydra.job.chdir=true", "set run_dir=DIR"),
        ("resume=auto", "run_dir=DIR"),
        ("resume=.", "not a run folder"),
        ("trainer.num_nodes=2", "torchrun"),
    ],
)
def test_a_mistake_gets_its_fix_before_any_training(arguments, message, cli, tmp_path):
    output = cli.fails("train", *TINY, *arguments.split(), cwd=tmp_path, env={"MASTER_ADDR": None})
    assert message in output
    assert not [file for file in tmp_path.rglob("*") if file.is_file()]


@pytest.mark.parametrize("arguments", ["checkpoint.monitor=psrn", "scheduler=plateau scheduler.monitor=psrn"])
def test_a_misspelt_metric_is_found_before_the_first_step(arguments, cli, tmp_path):
    assert "Did you mean psnr?" in cli.fails("train", *TINY, *arguments.split(), f"run_dir={tmp_path}")
    assert result(tmp_path)["step"] == 0


def test_more_gpus_than_the_machine_has(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    with pytest.raises(UserError, match="has 2 GPU"):
        hardware.choose_devices(4, "cuda")


@pytest.mark.parametrize(
    ("capability", "training", "precision"),
    [("amx_bf16", True, "bf16"), ("amx_bf16", False, "32"), ("avx2", True, "32")],
)
def test_auto_precision_follows_the_hardware(capability, training, precision, monkeypatch):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {capability: True})
    assert hardware.choose_precision("auto", "cpu", training) == precision


@pytest.mark.parametrize(
    ("argument", "text"), [("--help", "sr_original"), ("trainer.devcies=4", "trainer.devices")]
)
def test_help_and_typos_answer_without_torch(argument, text):
    done = subprocess.run(
        [sys.executable, "-X", "importtime", *script("train", argument)[1:]], capture_output=True, text=True
    )
    assert text in done.stdout + done.stderr
    assert "| torch\n" not in done.stderr.replace("  ", "") and "omegaconf" in done.stderr
    assert " torch.nn" not in done.stderr


def test_a_repeated_command_line_changes_nothing_even_where_it_sets_a_key_twice():
    line = ["task=sr", "trainer.max_steps=6", "trainer.max_steps=100"]
    assert newly_typed(Request.of("train", [*line, "resume=auto"]), line).values == {}
    assert newly_typed(Request.of("train", [*line, "seed=1"]), line).values == {"seed": 1}


def test_an_experiments_own_optimizer_sheds_the_tasks_keys_but_not_its_own_typos(tmp_path):
    (tmp_path / "experiment").mkdir()
    recipe = "# @package _global_\ndefaults: [override /task: %s, override /%s]\n%s"
    (tmp_path / "experiment" / "plain.yaml").write_text(recipe % ("mine", "optimizer: sgd", ""))
    (tmp_path / "experiment" / "typo.yaml").write_text(
        recipe % ("mine", "optimizer: sgd", "optimizer: {lrr: 1}")
    )
    (tmp_path / "task").mkdir()
    task = (
        (tree.ROOT / "task" / "sr.yaml")
        .read_text()
        .replace("optimizer:\n", "optimizer:\n  betas: [0.9, 0.99]\n")
    )
    (tmp_path / "task" / "mine.yaml").write_text(task.replace("name: sr", "name: mine"))

    def optimizer_of(experiment):
        settings = settings_of(f"experiment={experiment}", config_dirs=[tmp_path])
        return optimization.optimizer_factory(settings.optimizer)

    optimizer = optimizer_of("plain")([torch.nn.Parameter(torch.zeros(1))])
    assert isinstance(optimizer, torch.optim.SGD) and optimizer.defaults["lr"] == 2e-4
    with pytest.raises(UserError, match="lrr"):
        optimizer_of("typo")


def test_a_missing_extra_names_its_packages_for_installs_without_a_checkout():
    with pytest.raises(UserError, match=r"pip install '\.\[netcdf\]'\n.*pip install 'netCDF4>=1.7.1'$"):
        import_extra("no_such_module", "netcdf", "This")
