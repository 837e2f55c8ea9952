"""Configs that would take all memory or never finish are refused at once, and large real ones are not."""

import time

import pytest
import yaml

from taskzoo.commands.sweep.size import check_sweep_size
from taskzoo.engine.config.expansion import check_interpolations, read_yaml
from taskzoo.engine.config.request import Request
from taskzoo.errors import UserError
from tests.configs import settings_of
from tests.runs import TINY


def ladder(rung, first="[x, x]", rungs=12):
    """YAML in which each key uses the one before it nine times. `rung` gets that one's name."""
    lines = [f"k{index}: &k{index} {rung(f'k{index - 1}')}" for index in range(1, rungs)]
    return "\n".join([f"k0: &k0 {first}", *lines])


def nine(entry):
    return "[" + ", ".join([entry] * 9) + "]"


ALIASES = {
    "lists": ladder(lambda name: nine(f"*{name}")),
    "merges": ladder(lambda name: "{<<: " + nine(f"*{name}") + "}", first="{a: 1}"),
    "long text": ladder(lambda name: nine(f"*{name}"), first="x" * 100_000, rungs=4),
    "a circle": "k: &k [1, *k]",
}
INTERPOLATIONS = {
    "text": ladder(lambda name: f"${{{name}}}" * 9, first="x"),
    "lists": ladder(lambda name: nine(f"'${{{name}}}'")),
    "relative": ladder(lambda name: nine(f"'${{..{name}}}'")),
    "entries": ladder(lambda name: "[" + nine(f"'${{{name}[0]}}'") + "]"),
    "resolver": ladder(lambda name: f"${{oc.select:{name},0}}" * 9, first="x"),
}
RUNAWAY = {
    **{f"aliases: {name}": (text, "mine.yaml: its aliases") for name, text in ALIASES.items()},
    **{f"links: {name}": (text, "mine.yaml: its interpolations") for name, text in INTERPOLATIONS.items()},
    "nesting": ("k: " + "[" * 600 + "]" * 600, "nested too deeply"),
    "its own default": ("defaults: [mine]", "leads back to that file"),
}


def with_experiment(folder, text, *arguments):
    (folder / "experiment").mkdir()
    (folder / "experiment" / "mine.yaml").write_text(f"# @package _global_\n{text}\n")
    return settings_of(*TINY, "experiment=mine", *arguments, config_dirs=[folder])


@pytest.mark.timeout(60)
@pytest.mark.parametrize(("text", "message"), RUNAWAY.values(), ids=RUNAWAY)
def test_a_file_that_expands_without_end(text, message, tmp_path):
    settings_of(*TINY)  # imports
    started = time.process_time()
    with pytest.raises(UserError, match=message):
        with_experiment(tmp_path, text)
    assert time.process_time() - started < 2


@pytest.mark.timeout(60)
def test_typed_interpolations_that_multiply():
    rungs = [f"+k{index}=" + f"${{k{index - 1}}}" * 9 for index in range(1, 12)]
    with pytest.raises(UserError, match="its interpolations"):
        settings_of(*TINY, "+k0=x", *rungs, "run_dir=${k11}")


def test_interpolations_in_a_circle_are_named():
    with pytest.raises(UserError, match="seed: Recursive"):
        settings_of(*TINY, "seed=${trainer.max_steps}", "trainer.max_steps=${seed}")


def test_ordinary_aliases_and_interpolations_work(tmp_path):
    text = "base: &base {lr: 0.5}\noptimizer: {<<: *base, eps: '${base.lr}'}\nseed: ${oc.select:none,7}"
    settings = with_experiment(tmp_path, text)
    assert (settings.optimizer.get("lr"), settings.optimizer.get("eps"), settings.seed) == (0.5, 0.5, 7)


def test_the_names_of_imagenet_21k_may_be_shared(tmp_path):
    names = [f"n{index:08d}" for index in range(21_843)]
    check_interpolations({"task": {"classes": names}, "data": {"classes": "${task.classes}"}})
    (file := tmp_path / "config.yaml").write_text(f"task: &names [{', '.join(names)}]\ndata: *names")
    assert read_yaml(file) == {"task": names, "data": names}


def test_reading_yaml_leaves_syntax_errors_to_the_caller(tmp_path):
    (file := tmp_path / "config.yaml").write_text("a: [1")
    with pytest.raises(yaml.YAMLError):
        read_yaml(file)


def sweep_of(*arguments):
    return Request.of("train", arguments, sweep=True).overrides


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("seed=range(1000000000)", "1,000,000,000 values"),
        ("seed=shuffle(range(10001))", "10,001 values"),
        ("optimizer.lr=range(0,1,1e-9)", "optimizer.lr has"),
        ("optimizer.lr=range(0,inf)", "limit is 10,000"),
        ("seed=range(100) data.split_seed=range(100) optimizer=adam,sgd", "20,000 values"),
        (" ".join(f"+k{index}=0,1,2,3,4,5,6,7,8,9" for index in range(9)), "1,000,000,000 values"),
        ("seed=range(5,5)", "no value"),
        ("seed=range(5,0)", "no value"),
        ("seed=range(0,5,0)", "no value"),
        ("optimizer.lr=range(0,nan)", "no value"),
        ("optimizer.lr=interval(0,1) hydra.sweeper.n_trials=1000000000", "n_trials"),
    ],
)
def test_a_sweep_of_absurd_size(arguments, message):
    with pytest.raises(UserError, match=message):
        check_sweep_size(sweep_of(*arguments.split()))


def test_a_search_may_have_more_combinations_than_a_grid():
    overrides = sweep_of("seed=range(200)", "data.split_seed=range(200,0,-1)")
    check_sweep_size(overrides, is_grid=False)
    with pytest.raises(UserError, match="40,000"):
        check_sweep_size(overrides)


def test_the_sweep_command_counts_its_jobs_first(cli, tmp_path):
    assert "limit is 10,000" in cli.fails("train", "-m", *TINY, "seed=range(1000000000)", cwd=tmp_path)
    assert not any(tmp_path.iterdir())


def test_a_run_folder_with_an_absurd_config(cli, tmp_path):
    cli.run("train", *TINY, "trainer.max_steps=1", f"run_dir={tmp_path}")
    saved = (file := tmp_path / "config.yaml").read_text()
    file.write_text(f"{saved}\n{ALIASES['lists']}")
    assert "config.yaml: its aliases" in cli.fails("train", f"resume={tmp_path}")
    file.write_text(saved.replace("  width: 8\n", "  width: 3000\n"))
    assert "not (3000, 3, 3, 3)" in cli.fails("train", f"resume={tmp_path}", "trainer.max_steps=2")
