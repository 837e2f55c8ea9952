"""`compare` and the sweeps' tables: on made-up folders whose truth is known, and on real runs."""

import json
from html.parser import HTMLParser

import numpy as np
import pytest
import yaml
from scipy import stats

from taskzoo.cli.compare import split_list
from taskzoo.commands.compare.command import compare
from taskzoo.commands.compare.groups import group_runs
from taskzoo.commands.compare.intervals import Variance, half_width, variance_over_sources
from taskzoo.commands.compare.pairing import Metric, differences
from taskzoo.commands.compare.runs import read_runs
from taskzoo.commands.sweep.summary import summarise, why_weights_are_unranked
from taskzoo.errors import UserError
from taskzoo.io.text import write_records
from tests.image_forms import GOOD, photo
from tests.runs import TINY, table

HARDNESS = np.random.default_rng(0).normal(30, 4, 20)


def make_run(folder, scores, names=None, baseline=28.0, result=None, scoring=None, **keys):
    names = names or [f"{number:03d}" for number in range(len(scores))]
    folder.mkdir(parents=True)
    config = {"seed": 0, "run_dir": str(folder), "lr": 0.1} | {
        key.replace("__", "."): keys[key] for key in keys
    }
    (folder / "config.yaml").write_text(yaml.safe_dump(config))
    (folder / "overrides.yaml").write_text(yaml.safe_dump([f"lr={config['lr']}"]))
    metrics = {"psnr": float(np.mean(scores))}
    scoring = {
        "fingerprint": "f",
        "lead_metric": "psnr",
        "higher_is_better": ["psnr"],
        "baseline_is_fitted": False,
        "inputs": "i",
    } | (scoring or {})
    outcome = {"status": "finished", "task": "sr", "step": 1, "metrics": metrics, "scoring": scoring}
    outcome |= {"baseline": {"psnr": baseline}, "best": {"step": 1, "metrics": metrics}, **(result or {})}
    (folder / "result.json").write_text(json.dumps(outcome))
    rows = [
        {"name": name, "psnr": float(score), "source": name}
        for name, score in zip(names, scores, strict=True)
    ]
    write_records(folder / "samples.csv", rows)
    return folder


def noisy(level, seed):
    return HARDNESS + level + np.random.default_rng(seed).normal(0, 0.01, 20)


def found(*folders):
    return differences(group_runs(read_runs(folders), "psnr"), Metric("psnr", True))


class Page(HTMLParser):
    def __init__(self, file):
        super().__init__()
        self.tags, self.addresses, self.text = set(), [], ""
        self.feed(file.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.addresses += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.text += data


@pytest.mark.parametrize("count", [3, 5, 40])
def test_with_one_sample_a_source_the_interval_is_students(count):
    values = np.random.default_rng(count).normal(0, 1, count)
    low, high = stats.ttest_1samp(values, 0).confidence_interval()
    ours = half_width(variance_over_sources(values, list(map(str, range(count)))))
    assert ours == pytest.approx((high - low) / 2, rel=0.05)


def test_two_variances_combine_as_in_welchs_test():
    first, second = np.random.default_rng(0).normal(0, [[1], [3]], (2, 6))
    low, high = stats.ttest_ind(first[:3], second, equal_var=False).confidence_interval()
    parts = [Variance(each.var(ddof=1) / len(each), len(each) - 1) for each in (first[:3], second)]
    assert half_width(*parts) == pytest.approx((high - low) / 2)


def test_frames_of_one_video_do_not_narrow_the_interval():
    videos = np.random.default_rng(0).normal(0, 1, 6)
    frames = half_width(variance_over_sources(np.repeat(videos, 50), np.repeat(list("abcdef"), 50)))
    assert frames == pytest.approx(half_width(variance_over_sources(videos, list("abcdef"))))


def test_seeds_that_differ_on_every_sample_are_no_finding_but_a_worse_recipe_is(tmp_path):
    first = make_run(tmp_path / "a", noisy(0, 0))
    second = make_run(tmp_path / "b", noisy(0.05, 1), seed=1)
    (seeds,) = found(first, second)
    assert seeds.over_sources < seeds.mean < seeds.with_seeds and seeds.verdict == "no clear difference"
    near = make_run(tmp_path / "c", noisy(0.1, 2), lr=0.2)
    far = make_run(tmp_path / "d", noisy(-2, 3), lr=0.3)
    assert [each.verdict for each in found(first, second, near, far)] == ["no clear difference", "C is worse"]
    (alone,) = found(first, near)
    assert alone.verdict == "B is better" and "may be the seed's" in alone.remarks[0]


def test_folds_are_joined_although_what_follows_from_their_data_differs(tmp_path):
    folders = [
        make_run(
            tmp_path / f"{lr}_{fold}",
            noisy(lr, fold + 10 * lr)[fold::4],
            [str(number) for number in range(fold, 20, 4)],
            lr=lr,
            data__fold=fold,
            steps=100 + fold,
        )
        for lr in (1, 2)
        for fold in range(4)
    ]
    (whole,) = found(*folders)
    assert (whole.samples, whole.verdict) == (20, "B is better") and whole.mean == pytest.approx(1, abs=0.02)
    (part,) = found(*folders[:-1])
    assert part.samples == 15 and any("3 split(s)" in remark for remark in part.remarks)


@pytest.mark.parametrize(
    ("other", "reason"),
    [
        ({"names": list("abcdefghijklmnopqrst")}, "same samples"),
        ({"result": {"scoring": {"fingerprint": "g", "lead_metric": "psnr"}}}, "same samples"),
        ({"baseline": 25.0}, "same problem"),
        ({"scoring": {"inputs": "j"}}, "different inputs"),
        ({"scoring": {"definitions": {"psnr": "of grey as it is"}}}, "defined differently"),
        ({"scoring": {"inputs": None}, "baseline": 29.32}, "same problem"),  # grey, by an earlier release
    ],
)
def test_what_scored_something_else_is_not_comparable(other, reason, tmp_path):
    (difference,) = found(
        make_run(tmp_path / "a", HARDNESS), make_run(tmp_path / "b", HARDNESS, lr=1, **other)
    )
    assert (difference.verdict, difference.mean) == ("not comparable", None) and reason in difference.remarks[
        0
    ]


@pytest.mark.parametrize(("bicubic", "gain"), [(28.0, pytest.approx(1)), (29.0, None)])
def test_an_earlier_releases_one_baseline_is_set_against_its_namesake(bicubic, gain, tmp_path):
    earlier = make_run(tmp_path / "a", HARDNESS, baseline=bicubic, scoring={"inputs": None})
    result = {"baseline": {"psnr": 29.0}, "baselines": {"lanczos": {"psnr": 29.0}, "bicubic": {"psnr": 28.0}}}
    today = make_run(tmp_path / "b", HARDNESS + 1, result=result, scoring={"baseline_name": "bicubic"}, lr=1)
    assert found(earlier, today)[0].mean == gain


def evaluation(folder, run, scores, step=1, **keys):
    weights = str(run / "checkpoints" / "last.ckpt")
    return make_run(folder, scores, result={"weights": weights, "step": step}, weights=weights, **keys)


@pytest.mark.parametrize("evaluated", [False, True])
@pytest.mark.parametrize("kind", ["copy", "rerun", "step"])
def test_only_another_seed_counts_as_one(kind, evaluated, tmp_path):
    levels = {"a": (0, {}), "a1": (0.3, {"seed": 1}), "b": (0.5, {"lr": 0.2})}
    runs = {
        name: make_run(tmp_path / name, noisy(level, 0), **keys) for name, (level, keys) in levels.items()
    }
    scores, step = noisy(0, int(kind != "copy")), 1 + (kind == "step")
    if evaluated:  # an evaluation's own seed is not the model's
        extra = evaluation(tmp_path / "extra", runs["a"], scores, step, seed=7)
        runs = {
            name: evaluation(tmp_path / f"of_{name}", run, noisy(levels[name][0], 0))
            for name, run in runs.items()
        }
    else:
        extra = make_run(tmp_path / "extra", scores, result={"step": step})
    assert found(runs["a"], runs["b"], extra)[0] == found(runs["a"], runs["b"])[0]
    assert found(*runs.values(), extra)[0] == found(*runs.values())[0]
    assert found(*runs.values())[0].with_seeds > 1
    (alone,) = found(runs["a"], extra)
    assert alone.with_seeds is None


def test_values_from_the_environment_make_no_reruns(tmp_path):
    def run(name, level, seed):
        keys = {"seed": "${oc.env:SEED}", "lr": "${oc.env:RATE}"}
        return make_run(tmp_path / name, HARDNESS + level, result={"repeat": {"seed": seed}}, **keys)

    groups = group_runs(read_runs([run("a", 0, 0), run("b", 1, 1), run("c", 2, 0)]), "psnr")
    assert [[each.name for each in group.runs] for group in groups] == [["a", "b"], ["c"]]


def test_names_stay_text_and_nothing_is_overwritten(tmp_path):
    names = ["<script>alert(1)</script>", '"><img src=x>', "=1+1", "007", "写真 {{ 7*7 }}"]
    runs = [
        make_run(tmp_path / "r" / f"<b>{lr}", HARDNESS[:5] + lr, names, lr=lr, note=f"<i>{lr}")
        for lr in (1, 2)
    ]
    compare(runs, tmp_path / "out", worst=5)
    page = Page(tmp_path / "out" / "report.html")
    assert all(name in page.text for name in [*names, "<b>1", "<i>2"])
    assert page.tags.isdisjoint({"script", "b", "i", "link", "img"})
    assert "are not drawn" in page.text
    assert [float(row["psnr"]) for row in table(tmp_path / "out" / "summary.csv")] == pytest.approx(
        HARDNESS[:5].mean() + np.array([1, 2])
    )
    with pytest.raises(UserError, match="overwrite=true"):
        compare(runs, tmp_path / "out")
    with pytest.raises(UserError, match="holds runs"):
        compare(runs, tmp_path / "r")


def test_the_verdict_comes_last_after_a_few_keys_and_a_rate_stays_a_number(tmp_path, caplog):
    caplog.set_level("INFO")
    runs = [
        make_run(tmp_path / f"r/{lr}", HARDNESS + lr, lr=lr, **{f"key{each}": lr for each in range(80)})
        for lr in (0.001, 0.003)
    ]
    compare(runs, tmp_path / "out", worst=0)
    keys, _, verdict = (each for each in caplog.messages if each.startswith("\n") and "Report" not in each)
    assert keys.splitlines()[3].split()[0] == "lr" and keys.endswith("73 more are in the report.")
    assert "B is better" in verdict and "key79" in Page(tmp_path / "out/report.html").text
    assert "\nA,0.001," in (tmp_path / "out/summary.csv").read_text()


def test_folders_that_cannot_be_compared_are_named(tmp_path):
    first = make_run(tmp_path / "a", HARDNESS)
    with pytest.raises(UserError, match="two finished runs"):
        found(first, make_run(tmp_path / "b", HARDNESS, result={"status": "failed"}))
    with pytest.raises(UserError, match="one task at a time"):
        found(first, make_run(tmp_path / "c", HARDNESS, result={"task": "flow"}))
    with pytest.raises(UserError, match="neither a run nor a sweep"):
        found(tmp_path)


def test_a_list_may_name_a_sweeps_jobs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("0_lr=1,seed=2", "a b"):
        (tmp_path / name).mkdir()
    assert split_list("[0_lr=1,seed=2, a b,'gone']") == ["0_lr=1,seed=2", "a b", "gone"]


def test_a_sweeps_repeats_get_their_mean_spread_and_count(tmp_path):
    scores = {(1, 0): 30, (1, 1): 34, (1, 2): 32, (2, 0): 33, (2, 1): 33.5, (2, 2): None}
    for number, ((lr, seed), score) in enumerate(scores.items()):
        job = {"job": number, "sweep": "s", "values": {"lr": lr, "seed": seed}, "exit_status": int(not score)}
        (make_run(tmp_path / str(number), [score or 99]) / "job.json").write_text(json.dumps(job))
    summarise(tmp_path, "s", "psnr", "max")
    rows = [
        [float(row[key]) for key in ("lr", "count", "psnr", "psnr_sd")]
        for row in table(tmp_path / "groups.csv")
    ]
    assert rows == [pytest.approx([2, 2, 33.25, 0.125**0.5]), [1, 3, 32, 2]]


def swept(folder, jobs):
    for number, (values, score, options) in enumerate(jobs):
        job = {"job": number, "sweep": "s", "values": values, "exit_status": int(not score)}
        (make_run(folder / str(number), [score or 99], **options) / "job.json").write_text(json.dumps(job))
    outcomes = summarise(folder, "s", "psnr", "max")
    ranks = {int(row["job"]): row["rank"] for row in table(folder / "summary.csv")}
    return [ranks[number] for number in range(len(jobs))], why_weights_are_unranked(outcomes, "psnr")


@pytest.mark.parametrize(
    ("scoring", "reason"), [({"inputs": "j"}, "different inputs"), ({"fingerprint": "g"}, "same samples")]
)
def test_weights_that_were_given_something_else_are_not_ranked(scoring, reason, tmp_path):
    scorings = {"a": (30, {}), "b": (35, scoring), "c": (31, {})}
    jobs = [
        ({"weights": name}, score, {"scoring": scoring, "result": {"weights": name}})
        for name, (score, scoring) in scorings.items()
    ]
    ranks, why = swept(tmp_path, jobs)
    assert ranks == ["2", "", "1"] and "Jobs 0 and 1" in why and reason in why


def test_jobs_are_ranked_within_their_fold_and_settings_over_the_same_folds(tmp_path):
    scores = {(1, 0): 30, (1, 1): 20, (2, 0): 31, (2, 1): 18, (3, 0): 29, (3, 1): None}
    jobs = [
        ({"lr": lr, "data.fold": fold}, score, {"scoring": {"fingerprint": str(fold)}})
        for (lr, fold), score in scores.items()
    ]
    assert swept(tmp_path, jobs) == (["2", "1", "1", "2", "3", ""], None)
    assert {row["lr"]: row["rank"] for row in table(tmp_path / "groups.csv")} == {"1": "1", "2": "2", "3": ""}


@pytest.fixture
def real_runs(cli, tmp_path):
    for seed in range(6):
        GOOD["png-rgb-8"](photo(24, 40, seed)).save(tmp_path / "data", f"photo{seed}x")
    keys = (*TINY, f"data.root={tmp_path / 'data'}", "data.val_fraction=0.5", "trainer.max_steps=2")
    return [cli.run("train", *keys, f"seed={seed}", f"run_dir={tmp_path / str(seed)}") for seed in (0, 1)]


def test_real_runs_are_compared_with_their_pictures(real_runs, cli, tmp_path):
    first, second = real_runs
    done = cli.run(
        "compare", f"runs=[{first.run_dir},{second.run_dir}]", f"output={tmp_path / 'out'}", "worst=2"
    )
    (row,) = table(tmp_path / "out" / "differences.csv")
    gain = second.result["metrics"]["psnr"] - first.result["metrics"]["psnr"]
    assert float(row["mean"]) == pytest.approx(gain, abs=1e-4) and row["sources"] == "3"
    assert "no clear difference" in done.output
    addresses = Page(tmp_path / "out" / "report.html").addresses
    assert len(set(addresses)) == 1 + 2 + 2 * 2  # the curves, the previews and the worst cases
    assert all(address.startswith("data:image/png") for address in addresses)


@pytest.mark.slow
def test_a_sweep_of_eval_is_ranked_and_compared(real_runs, cli, tmp_path):
    weights = ",".join(str(run.run_dir / "checkpoints" / "best.ckpt") for run in real_runs)
    cli.run("eval", "-m", f"weights={weights}", f"run_dir={tmp_path / 'sweep'}")
    scores = [float(row["psnr"]) for row in table(tmp_path / "sweep" / "summary.csv")]
    wanted = sorted((run.result["best"]["metrics"]["psnr"] for run in real_runs), reverse=True)
    assert scores == pytest.approx(wanted, rel=1e-5)
    done = cli.run("compare", tmp_path / "sweep", f"output={tmp_path / 'out'}")
    assert "2 runs in 1 group" in done.output and "not drawn" not in done.output


@pytest.mark.slow
def test_a_sweep_of_eval_stops_at_weights_that_bring_other_preprocessing(real_runs, cli, tmp_path):
    keys = (*TINY, f"data.root={tmp_path / 'data'}", "data.val_fraction=0.5", "trainer.max_steps=2")
    noisy_run = cli.run("train", *keys, "data.degradation=noise", f"run_dir={tmp_path / 'noisy'}")
    weights = ",".join(str(run.run_dir / "checkpoints" / "best.ckpt") for run in (real_runs[0], noisy_run))
    assert "different inputs" in cli.fails(
        "eval", "-m", f"weights={weights}", f"run_dir={tmp_path / 'sweep'}"
    )
    assert [row["rank"] for row in table(tmp_path / "sweep" / "summary.csv")] == ["", ""]
