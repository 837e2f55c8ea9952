"""Whatever users call their keypoints, lengths, classes and files stays their text, through every command."""

import json
import random

import pytest
import yaml

import taskzoo
from tests.flow_files import write_scene
from tests.keypoints_data import save_image, save_json
from tests.runs import table

PIECES = [
    "$x^$",
    "a\nb",
    "a\r",
    "${x}",
    "???",
    "=1+1",
    "a,b",
    'a"b',
    "it's",
    "a.b",
    "[a]",
    "{a}",
    "*",
    "%s",
    "007",
]
PIECES += ["null", "é", "鼻", "🐁", "a b", "\\", "a;b", "#", "~", "-", "a\tb", "_target_", "1e3", ":"]
SEEDS = [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(1, 6))]
SHORT = [
    "preset=tiny",
    "trainer.accelerator=cpu",
    "precision=32",
    "trainer.max_steps=1",
    "run_dir=it's a $run",
]


def awkward_names(seed, count, extra=()):
    """Between them the names hold every piece. Every other seed leaves some pieces on their own."""
    pieces = [*PIECES, *extra]
    random.Random(seed).shuffle(pieces)
    if seed % 2:
        return pieces[:count]
    return ["".join(pieces[start::count]) for start in range(count)]


def through_all_commands(cli, folder, training, predicting):
    """Train, resume, export and predict from the export. Return the run's folder and the loaded task."""
    run = cli.run("train", *SHORT, "data.root=data", *training, cwd=folder).run_dir
    columns = list(table(run / "metrics.csv")[0])
    options = [each for each in training if each.startswith("--")]
    resumed = cli.run("train", f"resume={run}", "trainer.max_steps=2", *options, cwd=folder, curves=True)
    assert "has changed" not in resumed.output and (run / "curves.png").is_file()
    rows = table(run / "metrics.csv")
    assert [row["step"] for row in rows] == ["1", "2"] and list(rows[0]) == columns
    assert {f"val/{name}" for name in resumed.result["metrics"]} <= set(columns)
    export = folder / "[my] model=$1.safetensors"
    cli.run("export", f"weights={run}/checkpoints/last.ckpt", f"output={export}", cwd=folder)
    cli.run("predict", f"weights={export}", *predicting, "output=out", "trainer.accelerator=cpu", cwd=folder)
    return resumed, taskzoo.load_task(export)


def cells(file, column):
    """A table's cells, without the apostrophe that keeps a spreadsheet from reading one as a formula."""
    return {row[column].removeprefix("'") for row in table(file)}


@pytest.mark.parametrize("seed", SEEDS)
def test_keypoints_and_lengths(seed, cli, tmp_path):
    files = awkward_names(seed, 4)
    names = awkward_names(seed + 10, 4, ["a/b"])
    lengths = awkward_names(seed + 20, 3, ["a/b"])
    for index, name in enumerate(files):
        save_image(tmp_path / "data" / f"{index}" / f"{name.replace(chr(92), '')}f.png", seed=index)
    images = sorted((tmp_path / "data").rglob("*.png"))
    points = [value for index in range(6) for value in (10 + 9 * index, 8 + 7 * index, 2)]
    labels = {
        "images": [
            {"id": index, "file_name": file.relative_to(tmp_path / "data").as_posix()}
            for index, file in enumerate(images)
        ],
        "categories": [{"id": 1, "name": lengths[0], "keypoints": [*names, "top", "bottom"]}],
        "annotations": [
            {"id": index, "image_id": index, "category_id": 1, "keypoints": points}
            for index in range(len(images))
        ],
    }
    save_json(tmp_path / "data" / "annotations.json", labels)
    (tmp_path / "conf" / "experiment").mkdir(parents=True)
    recipe = {"task": {"lengths": {name: ["top", "bottom"] for name in lengths}}}
    (tmp_path / "conf" / "experiment" / "lab.yaml").write_text(
        "# @package _global_\n" + yaml.safe_dump(recipe)
    )
    training = ["--config-dir=conf", "task=keypoints", "experiment=lab"]
    resumed, task = through_all_commands(cli, tmp_path, training, ["input=data"])
    assert list(task.keypoint_names) == [*names, "top", "bottom"]
    assert all(any(name in metric for metric in resumed.result["metrics"]) for name in lengths)
    assert cells(tmp_path / "out" / "keypoints.csv", "keypoint") == {*names, "top", "bottom"}
    assert cells(tmp_path / "out" / "lengths.csv", "length") == set(lengths)
    written = json.loads((tmp_path / "out" / "labels.json").read_bytes())
    assert {(tmp_path / "out" / entry["file"]).resolve() for entry in written.values()} == set(images)


@pytest.mark.parametrize("seed", SEEDS)
def test_classes(seed, cli, tmp_path):
    classes = awkward_names(seed, 4)
    for name in classes:
        for index, file in enumerate(awkward_names(seed + 10, 3)):
            save_image(tmp_path / "data" / name / f"{file}.png", 8, 8, index)
    _, task = through_all_commands(cli, tmp_path, ["task=diffusion", "task.conditional=true"], ["count=4"])
    assert set(task.classes) == cells(tmp_path / "out" / "classes.csv", "class") == set(classes)


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("task_name", ["sr", "inversion", "flow"])
def test_files(task_name, seed, cli, tmp_path):
    names = awkward_names(seed, 4)
    for index, name in enumerate(names):
        if task_name == "flow":
            write_scene(tmp_path / "data" / name, size=(24, 32), seed=index)
        else:
            save_image(tmp_path / "data" / f"{name}.png", 32, 32, index)
    resumed, _ = through_all_commands(cli, tmp_path, [f"task={task_name}"], ["input=data"])
    written = {file.name for file in (tmp_path / "out").iterdir()}
    assert written >= {name if task_name == "flow" else f"{name}.png" for name in names}
    (held_out,) = json.loads((resumed.run_dir / "split.json").read_bytes())["held_out"]
    assert any(name in held_out for name in names)
