"""Every numeric key, given 0, -1, NaN, infinity, a huge value or a wrong type, is refused or truly valid.

Refused is a message that names the key, within 2 s of CPU time and 1 GB beyond the imports. Where a valid run of
two steps takes longer than that, its time is the limit. Valid is a run that steps and validates with finite results
and, for the keys of a task or its data, then predicts.
"""

import random
import sys
from dataclasses import replace

import pytest

from taskzoo.engine.config import tree
from tests.contract import edge_runs, numeric_keys
from tests.contract.numeric_keys import all_cases

pytestmark = pytest.mark.skipif(
    sys.platform != "linux", reason="it forks, and reads Linux's account of the memory"
)

SAMPLE = 12


def wrong_among(cases, cli, folder):
    with edge_runs.runner(cli.context, cases[0].task, folder) as run:
        outcomes = {str(case): run(case) for case in cases}
    return {case: outcome.detail for case, outcome in outcomes.items() if outcome.verdict == "wrong"}


@pytest.mark.slow
@pytest.mark.timeout(3600)
@pytest.mark.parametrize("name", tree.options("task"))
def test_the_whole_grid(name, cli, tmp_path):
    wrong = wrong_among(all_cases(name), cli, tmp_path)
    assert not wrong, "\n".join(f"{case}: {detail}" for case, detail in wrong.items())


def test_a_seeded_sample(cli, tmp_path):
    cases = all_cases(numeric_keys.ENGINE_TASK, option_count=8)
    assert wrong_among(random.Random(numeric_keys.SEED).sample(cases, SAMPLE), cli, tmp_path) == {}


@pytest.mark.slow
def test_the_walk_finds_keys_of_every_kind():
    found = {f"{case.command} {case.task} {case.override}" for case in all_cases() if case.edge == "nan"}
    assert found >= {
        "train sr ++optimizer.betas=[0.9,nan]",  # a list's entry
        "train flow ++model.gru_kernels=[[3,nan]]",
        "train sr ++trainer.limit_val_batches=nan",  # null by default
        "train keypoints ++task.losses.sum=nan",
        "train sr ++trainer.min_steps=nan",  # in no YAML file
        "train sr ++scheduler.final_div_factor=nan",  # of another option
        "train sr ++scheduler.milestones=[nan,80%,90%,95%]",  # text by default
        "train diffusion ++task.beta_range=[nan,0.02]",
        "benchmark diffusion ++max_seconds=nan",
    }


@pytest.mark.slow
def test_the_judge_can_fail(cli, tmp_path):
    seed = numeric_keys.Case("train", "sr", (), "seed", "0", "seed=0", ("seed",))
    cases = [
        seed,
        replace(seed, override="data.batch_size=0"),
        replace(seed, override="trainer.max_steps=0"),
        replace(seed, override="+model._target_=os.abort"),
        replace(seed, edge="nan", override="seed=1"),
    ]
    assert list(wrong_among(cases, cli, tmp_path)) == list(map(str, cases[1:]))
