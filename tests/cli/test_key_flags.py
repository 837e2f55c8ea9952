"""`--key=value`, as `wandb agent` passes a sweep's parameters."""

import random

import pytest
import yaml
from wandb.sdk.launch.sweeps.utils import create_sweep_command_args

from taskzoo.cli.key_flags import with_flags_as_overrides
from taskzoo.engine.config.request import parse
from tests.runs import TINY


def flags(parameters):
    """The arguments as the agent's own code writes them."""
    entries = {name: {"value": value} for name, value in parameters.items()}
    return create_sweep_command_args({"args": entries})["args"]


def random_value(draw, depth=2):
    texts = ["plain", "two words", "it's", 'a "b"', "a,b", "x=[1]", "None", "7", "größe", "C:\\data\\", ""]
    leaves = [None, True, False, draw.randrange(-9, 10**6), 10 ** draw.uniform(-12, 20), draw.choice(texts)]
    kind = draw.choice(["leaf", "list", "dict"]) if depth else "leaf"
    if kind == "leaf":
        return draw.choice(leaves)
    values = [random_value(draw, depth - 1) for _ in range(draw.randrange(4))]
    return values if kind == "list" else {f"key_{index}": each for index, each in enumerate(values)}


def test_any_list_arrives_as_the_sweep_holds_it():
    draw = random.Random(0)
    for _ in range(60):
        value = [random_value(draw), random_value(draw)]
        (override,) = with_flags_as_overrides(flags({"parameters.freeze": value}))
        assert repr(parse(override).value) == repr(value)


def test_options_and_overrides_are_left_alone():
    words = ["--config-dir=conf", "--cfg=job", "--package=data", "--info=all", "-m", "seed=None", "--help"]
    assert with_flags_as_overrides(words) == words
    assert with_flags_as_overrides(["--logger=[csv,wandb]", "--+data.own=1"]) == [
        "logger=[csv,wandb]",
        "+data.own=1",
    ]


def test_every_kind_of_parameter_reaches_the_config(cli):
    parameters = {
        "optimizer": {"lr": 1e-05, "betas": [0.8, 0.9]},
        "scheduler": "cosine",
        "task.ema_decay": None,
        "task.ema_warmup": False,
        "trainer.deterministic": True,
        "parameters.freeze": ["conv_first.*"],
        "data.val_root": None,
        "logger.name": "rate, first try",
    }
    output = cli.run(
        "train", "--cfg", "job", *TINY, "seed=1", *flags(parameters), "--seed=2", quiet_logger=False
    )
    config = yaml.safe_load(output.output)
    assert (config["optimizer"]["lr"], config["optimizer"]["betas"]) == (1e-05, [0.8, 0.9])
    assert (config["scheduler"]["name"], config["seed"]) == ("cosine", 2)
    for key in [key for key in parameters if "." in key]:
        section, name = key.split(".")
        assert config[section][name] == parameters[key], key


@pytest.mark.parametrize("parameters", [{"optimizer.lrr": 0.1}, {"optimizer": {"lrr": 0.1}}])
def test_a_misspelt_parameter_gets_the_usual_message(parameters, cli):
    assert "Did you mean optimizer.lr?" in cli.fails("train", *TINY, *flags(parameters))
