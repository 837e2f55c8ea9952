"""Every task in conf/task runs these tests on its tiny preset, and so does each variant in variants/."""

import re
import runpy
from pathlib import Path

import pytest

from taskzoo.engine.config import tree
from tests.contract.variants import Variant, all_variants
from tests.contract.variants.inversion import ADVERSARIAL

CASES = (
    dict.fromkeys(tree.options("task"), Variant()) | {"gan": Variant(refused=ADVERSARIAL)} | all_variants()
)
#: A variant runs these with `make test`, and the others with `make test-slow`.
QUICK_FOR_VARIANTS = ("test_a_run_leaves_its_folder", "test_eval_repeats")
#: These bring a model of their own, or test the comparison itself. Recomputing blocks meets the strategy only
#: in DDP's reduction and in stage 3's gathering of weights, so those two do.
NOT_FOR_VARIANTS = re.compile(
    r"test_it_|without_forward|the_comparison_fails|activation_checkpointing.*(sharded|deepspeed[12])"
)
#: This goes through every file that is written, whichever network gave the results.
FOR_EACH_WRITER = "test_a_kill_at_any_moment"
#: These take long or depend little on the task, so `make test` runs them for one.
QUICK_FOR_ONE_TASK = re.compile(
    r"the_comparison_fails|without_forward|it_exports|lora_trains|muon|train_as_one.*(sharded|deepspeed)"
    r"|onnx_matches|kills_at_random|mixed_precision_stays|on_three_processes"
    r"|it_resumes|it_fine_tunes"
)
#: All that `make test` runs for `gan`, which shares most of its code with other tasks.
QUICK_FOR_GAN = re.compile(
    r"a_run_leaves|eval_repeats|processes_train_as_one.*ddp(?!_)|stopped_in_mid|replays_are_plain|reads_nothing_back"
)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in list(items):
        given = item.callspec.params if hasattr(item, "callspec") else {}
        is_contract = item.path.is_relative_to(Path(__file__).parent)
        is_gans = is_contract and "gan" in map(given.get, ("contract_case", "task", "name"))
        if is_gans and not QUICK_FOR_GAN.search(item.name):
            item.add_marker(pytest.mark.slow)
        case = given.get("contract_case")
        if case is None:
            continue
        if "-" not in case:
            is_slow = case != "sr" and QUICK_FOR_ONE_TASK.search(item.name)
        elif NOT_FOR_VARIANTS.search(item.name) or (
            item.name.startswith(FOR_EACH_WRITER) and not CASES[case].writes_other_files
        ):
            items.remove(item)
            continue
        else:
            is_slow = not item.name.startswith(QUICK_FOR_VARIANTS)
        if is_slow:
            item.add_marker(pytest.mark.slow)


@pytest.fixture(
    scope="session",
    params=[pytest.param(name, marks=pytest.mark.xdist_group(f"contract-{name}")) for name in CASES],
)
def contract_case(request):
    return request.param


@pytest.fixture(scope="session")
def task(contract_case):
    return contract_case.partition("-")[0]


@pytest.fixture(scope="session")
def refused(contract_case):
    return CASES[contract_case].refused


@pytest.fixture(scope="session")
def reference_patch(contract_case):
    return CASES[contract_case].reference_patch


@pytest.fixture(scope="session")
def tiny(task, contract_case, tmp_path_factory):
    keys = CASES[contract_case].keys
    keys = keys(tmp_path_factory.mktemp("variant")) if callable(keys) else keys
    return [f"task={task}", "preset=tiny", *keys, "trainer.accelerator=cpu", "precision=32"]


@pytest.fixture(scope="session")
def trained(tiny, cli, tmp_path_factory):
    """A finished run that logged to W&B."""
    folder = tmp_path_factory.mktemp("trained") / "run"
    length = ["trainer.max_steps=4", "trainer.val_check_interval=2", "trainer.log_every_n_steps=1"]
    return cli.run("train", *tiny, *length, "logger=wandb", f"run_dir={folder}", curves=True)


@pytest.fixture(scope="session")
def weights(trained):
    return trained.run_dir / "checkpoints" / "last.ckpt"


@pytest.fixture(scope="session")
def predict_arguments(task, contract_case, tmp_path_factory):
    name = CASES[contract_case].inputs or task
    make = runpy.run_path(str(Path(__file__).with_name("inputs") / f"{name}.py"))["arguments"]
    return make(tmp_path_factory.mktemp("inputs"))
