"""`task.animals`: samples, the two networks' geometry, scores of whole frames, tracks and their files."""

import math
import re
import sys
from itertools import cycle, islice

import numpy as np
import pytest
import torch
from PIL import Image
from torch.nn import functional

import taskzoo
from taskzoo.core.data.samples import collate
from taskzoo.datamodules.keypoints import KeypointData
from taskzoo.datamodules.keypoints.animals.arena import arena_item, draw_arena, write_arena
from taskzoo.datamodules.keypoints.animals.body import poses_of
from taskzoo.datamodules.keypoints.animals.pasting import paste, turn_and_move
from taskzoo.datamodules.keypoints.animals.tracks import read_tracks
from taskzoo.datamodules.keypoints.batch import Tracked
from taskzoo.errors import UserError
from taskzoo.io.video import write_video
from taskzoo.metrics.keypoints_tracks import TrackedFrame, count_identities
from taskzoo.models.adapters.timm_animals import TimmAnimals
from taskzoo.samples.animals import LABELLED, write_project
from taskzoo.tasks.keypoints import Keypoints
from taskzoo.tasks.keypoints.linking import pose_distances
from taskzoo.tasks.keypoints.prediction import AnimalPrediction
from tests.configs import settings_of
from tests.contract.variants.keypoints import TINY_ANIMALS, TINY_TIMM
from tests.keypoints_data import coco_set, thing
from tests.metrics.test_keypoints_tracks import CLIPS
from tests.runs import table

NAMES = ["nose", "body", "tail"]
STYLE = {"dot_sd": 1.25}


class Dots(torch.nn.Module):
    """Needs no training, for animals that are a red, a green and a blue blob."""

    keypoint_count = 3
    centres_take_any_size = True

    def __init__(self, crop):
        super().__init__()
        self.crop_size = crop

    def forward(self, image, centres=False):
        cells = functional.avg_pool2d(image + 0.5, 2, 4, 1)[..., :-1, :-1]  # cell i is at position 4 i
        return cells[:, 1:2] if centres else cells


def pose(x, y, length):
    return np.array([x, y]) + np.outer([0.5, 0, -0.5], [0.8, 0.6]) * length


def draw(poses, size, sd):
    rows, columns = np.indices(size) + 0.5
    image = np.zeros((3, *size))
    for channel, (x, y) in (pair for each in poses for pair in enumerate(each)):
        image[channel] += np.exp(((columns - x) ** 2 + (rows - y) ** 2) / (-2 * sd**2))
    return (255 * image.clip(0, 1)).round().astype(np.uint8).transpose(1, 2, 0)


def labelled(root, frames, size=(200, 300), sd=4, shown=None, **arguments):
    """Return the data of these frames' poses. `shown` has those that are drawn, if they differ."""
    objects = {
        f"{number}.png": [
            {
                "category_id": 1,
                "keypoints": np.pad(each, ((0, 0), (0, 1)), constant_values=2).ravel().tolist(),
            }
            for each in poses
        ]
        for number, poses in enumerate(frames)
    }
    coco_set(root, objects, NAMES)
    for name, poses in zip(objects, shown or frames, strict=True):
        Image.fromarray(draw(poses, size, sd)).save(root / name)
    data = KeypointData(root=root, split="all", animals="auto", targets=STYLE, **arguments)
    data.prepare_scoring()
    return data


def task_of(data, **arguments):
    values = {
        key: each for key, each in data.describe().items() if key not in ("keypoint_count", "in_channels")
    }
    task = Keypoints(Dots(data.crop), **values | {"animals": "auto", "targets": STYLE} | arguments).eval()
    task.data_for_inputs = KeypointData(animals="auto", val_batch_size=4)
    return task


def scores(data, **arguments):
    task = task_of(data, **arguments)
    batch = collate([data.load(item, 0, train=False) for item in data.items["val"]])
    metrics = task.build_metrics()
    task.update_metrics(metrics, batch, task.predict(batch))
    found = {}
    for name, metric in metrics.items():
        value = metric.compute()
        found |= value if isinstance(value, dict) else {name: value}
    return {name: float(value) for name, value in found.items()}


@pytest.mark.parametrize(("length", "crop", "sd"), [(20, 64, 2), (80, 96, 5), (500, 256, 18)])
def test_animals_of_any_size_are_found_where_they_are(length, crop, sd, tmp_path):
    poses = [
        pose(0.61 * length + 20, 0.53 * length + 20, length),
        pose(2.07 * length + 40, 0.72 * length + 20, length),
    ]
    data = labelled(tmp_path, [poses], (round(1.3 * length) + 41, 3 * length + 63), sd)
    assert (data.describe()["animal_size"], data.describe()["centre_keypoints"]) == (length, ["body"])
    assert data.crop == (crop, crop)
    found = scores(data, lengths={"long": ["nose", "tail"]})
    assert (found["missed"], found["extra"], found["pck"]) == (0, 0, 1)
    assert found["error_px"] < 0.03 * sd and found["long_error_px"] < 0.05 * sd
    assert "idf1" not in found


def test_missed_and_extra_animals_are_counted_and_a_miss_costs_its_size(tmp_path):
    first, second, third = pose(50, 50, 40), pose(150, 100, 40), pose(250, 150, 40)
    data = labelled(tmp_path, [[first, second], [first]], shown=[[first], [first, second, third]])
    found = scores(data)
    assert (found["missed"], found["extra"]) == (1, 2)
    assert found["error_px"] == pytest.approx(40 / 3, abs=0.1)
    assert scores(data, animals=2)["extra"] == 1


def test_an_animal_that_is_marked_without_points_is_neither_background_nor_extra(tmp_path):
    first = pose(30, 30, 20)
    keypoints = np.pad(first, ((0, 0), (0, 1)), constant_values=2).ravel().tolist()
    coco_set(
        tmp_path,
        {"a.png": [thing(keypoints=keypoints), thing(keypoints=[0] * 9, bbox=[60, 40, 30, 30])]},
        NAMES,
    )
    Image.fromarray(draw([first, pose(75, 55, 20)], (90, 100), 2)).save(tmp_path / "a.png")
    data = KeypointData(root=tmp_path, split="all", animals="auto", targets=STYLE)
    data.prepare_scoring()
    assert scores(data)["extra"] == 0
    counted = data.load(data.items["val"][0], 0, train=False).centre_targets[1]
    assert 49 <= (counted == 0).sum() <= 64


def test_training_targets_lie_on_the_animals_pasted_ones_too(tmp_path):
    data = labelled(
        tmp_path,
        [[pose(150, 100, 60)]],
        any_heading=True,
        augmentation={"pasting": 1, "gamma": 0, "scale": 0},
    )
    counts = set()
    for seed in range(12):
        sample = data.load(data.items["val"][0], seed, train=True)
        seen = Dots(data.crop)(sample.centre_image[None])[0]
        targets = sample.centre_targets[0] / 255
        assert targets[seen[1] > 0.7].gt(0.3).all()
        assert seen.amax(0)[targets > 0.8].gt(0.3).all()  # another's nose or tail may cover a centre
        counts.add(round(float(targets.sum()) / (2 * math.pi * 1.25**2)))
        at_targets = (
            Dots(data.crop)(sample.image[None])[0]
            .flatten(1)
            .gather(1, sample.targets_quarter.flatten(1).argmax(1, True))
        )
        assert at_targets[sample.targets_quarter.amax((1, 2)) > 200].min() > 0.3
    assert {0, 3} <= counts


@pytest.mark.parametrize(("floor", "animal"), [(10, 200), (60_000, 900)])
def test_a_pasted_animal_brings_no_background_over_its_neighbour(floor, animal):
    frame = np.full((100, 100, 1), floor, np.uint8 if floor < 256 else np.uint16)
    frame[48:52, 30:70] = animal
    canvas = frame.copy()
    move = turn_and_move(np.array([50, 50]), np.array([60, 50]), math.pi / 2)
    paste(canvas, frame, np.array([[30.0, 50], [70, 50]]), move, 40)
    frame[30:70, 58:62] = animal
    assert np.abs(canvas.astype(int) - frame).max() <= 1


@pytest.fixture(scope="module")
def passing(tmp_path_factory):
    """A task, and a video of three stretches in which one animal overtakes another, which later hides for a while."""
    folder = tmp_path_factory.mktemp("passing")
    frames = [[pose(20 + 2 * n, 20, 20), pose(60 + n, 70, 20)][: 1 if 60 <= n < 67 else 2] for n in range(70)]
    write_video(folder / "a.mp4", (draw(each, (96, 192), 3) for each in frames), crf=0)
    return task_of(labelled(folder, frames[:1], (96, 192))), folder / "a.mp4", frames


def test_python_links_across_the_stretches_of_a_video(passing):
    task, video, frames = passing
    clips = taskzoo.predict(task, video)
    assert len(clips) == 3
    rows = {}
    for clip, numbers in zip(clips, clips.frames, strict=True):
        for number, points, ids in zip(numbers, clip.points, clip.individual, strict=True):
            assert (ids >= 0).sum() == len(frames[number])
            for individual, y in zip(ids[ids >= 0].tolist(), points[:, 1, 1].tolist(), strict=False):
                assert rows.setdefault(individual, round(y, -1)) == round(y, -1)
    assert sorted(rows.values()) == [20, 70]


def test_another_trackers_boxes_give_the_animals_and_their_ids(passing, tmp_path):
    task, video, frames = passing
    (tmp_path / "a.txt").write_text("".join(f"{n + 1},7,{50 + n},56,26,22,1,-1,-1,-1\n" for n in (0, 1, 40)))
    task = task_of(labelled(tmp_path, frames[:1], (96, 192)))
    task.data_for_inputs = KeypointData(animals="auto", tracks_file=tmp_path, val_batch_size=4)
    first, second, third = taskzoo.predict(task, video)
    assert first.individual[:3, 0].tolist() == [7, 7, -1] and third.individual.shape == (6, 0)
    np.testing.assert_allclose(second.points[8, 0], frames[40][1], atol=0.5)


@pytest.mark.parametrize(
    "text",
    [
        "2,7,10.5,20,4,6,0.9,-1,-1,-1\n",
        "2 7 10.5 20 4 6\r\n\r\n",
        "\ufeff2;7;10,5;20;4;6\n;;;;;\n",
        "frame,id,x,y,width,height\n1,7,10.5,20,4,6\n",
        "\ufeffID;Frame;X;Y;Width;Height;note\r\n7;1;10,5;20;4;6;ok\r\n",
    ],
)
def test_tracks_as_people_save_them(text, tmp_path):
    (tmp_path / "a.csv").write_text(text, encoding="utf-8")
    assert read_tracks(tmp_path / "a.csv", 2) == {1: [Tracked(7, 12.5, 23)]}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("0,1,0,0,1,1", "counts from 1"),
        ("frame,id,x,y,width,height\n2,1,0,0,1,1", "no frame 2"),
        ("1,-1,0,0,1,1", "its id -1"),
        ("1,1,0,0,1,1\n1,1,5,5,1,1", "id 1 twice"),
        ("1,1,0,0", "it needs"),
        ("frame,x,y\n0,1,1", "no row names the columns"),
    ],
)
def test_bad_tracks_are_refused(text, message, tmp_path):
    (tmp_path / "a.csv").write_text(text)
    with pytest.raises(UserError, match=message):
        read_tracks(tmp_path / "a.csv", 2)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"framing": "box"}, "task.framing=box"),
        ({"neighbour_offset": 2}, "task.neighbour_offset"),
        ({"curve_names": ["tail"]}, "tail is a curve"),
        ({"centre_keypoints": ["bdy"]}, "Did you mean body"),
        ({"animals": 0}, "task.animals"),
        ({"animals": None}, "Set task.animals=auto"),
    ],
)
def test_keys_that_do_not_suit_are_refused(arguments, message):
    with pytest.raises(UserError, match=message):
        Keypoints(Dots((64, 64)), **{"keypoint_names": NAMES, "animals": "auto"} | arguments)


@pytest.mark.slow
@pytest.mark.parametrize("backbone", ["test_vit", "test_convnext", "swin_tiny_patch4_window7_224"])
def test_other_backbones_train_and_run_on_whole_frames(backbone, tmp_path):
    data = labelled(tmp_path, [[pose(50, 50, 40), pose(150, 100, 40)]], (150, 290))
    model = TimmAnimals(3, backbone, pretrained=False, head_width=8, data_crop_size=data.crop)
    task = Keypoints(model, keypoint_names=NAMES, animals=2, animal_size=40, min_centre_confidence=0)
    batch = collate([data.load(data.items["val"][0], 0, train=False)] * 2)
    sum(task.loss(batch).values()).backward()
    assert all(each.grad is not None for each in model.parameters() if each.requires_grad)
    with torch.no_grad():
        assert task.eval().predict(batch).points.shape == (2, 2, 3, 2)


@pytest.mark.parametrize(
    ("keys", "backbone", "rate"),
    [
        ([], "small", 1e-2),
        (["data.root=my.mice/day [1]"], "resnet18.a1_in1k", 2e-3),
        (["data.root=mice", "model.backbone=small"], "small", 1e-2),
    ],
)
def test_the_demo_takes_the_small_backbone_only_for_drawn_animals(keys, backbone, rate):
    settings = settings_of("experiment=keypoints_animals", "preset=demo", *keys)
    assert (settings.model.get("backbone"), settings.optimizer.get("lr")) == (backbone, rate)


def test_the_small_backbone_needs_no_timm(monkeypatch):
    monkeypatch.setitem(sys.modules, "timm", None)
    model = TimmAnimals(3, "small", data_crop_size=64)
    model.load_pretrained()
    image = torch.zeros(2, 3, 64, 96)
    assert model(image).shape == (2, 3, 16, 24) and model(image, centres=True).shape == (2, 1, 16, 24)


def test_the_sample_project_reads_back_as_it_was_drawn(tmp_path):
    write_project(tmp_path, ["littered7"])
    data = KeypointData(root=tmp_path, split="all", animals="auto")
    data.prepare_scoring()
    for item, frame in zip(data.items["val"], LABELLED, strict=True):
        read, drawn = (
            poses_of([animal.labels for animal in each.animals], data.schema.names)
            for each in (item, arena_item(7, frame))
        )
        np.testing.assert_allclose(read, drawn, atol=0.01)


@pytest.mark.slow
def test_the_demo_follows_the_drawn_animals(cli, tmp_path):
    keys = ["experiment=keypoints_animals", "preset=demo", "trainer.val_check_interval=800", "logger=none"]
    metrics = cli.run("train", *keys, f"run_dir={tmp_path}").result["metrics"]
    assert metrics["error_px_median"] < 2 and metrics["idf1"] > 0.9, metrics


@pytest.fixture(scope="module")
def trained(cli, tmp_path_factory):
    keys = [
        "experiment=keypoints_animals",
        "preset=demo",
        *TINY_TIMM,
        "model.head_width=24",
        "optimizer.lr=1e-2",
    ]
    keys += ["trainer.max_steps=500", "trainer.val_check_interval=500", "logger=none"]
    return cli.run("train", *keys, f"run_dir={tmp_path_factory.mktemp('animals')}")


@pytest.mark.slow
def test_a_small_network_follows_the_drawn_animals(trained):
    metrics = trained.result["metrics"]
    assert metrics["error_px_median"] < 2 and metrics["idf1"] > 0.9, metrics


@pytest.mark.slow
@pytest.mark.parametrize("animals", ["auto", 3])
def test_its_identities_hold_where_they_cross_leave_and_return(animals, trained, tmp_path):
    task = taskzoo.load_task(trained.run_dir / "checkpoints/last.ckpt", overrides=[f"task.animals={animals}"])
    for clip in CLIPS:
        write_arena(tmp_path / f"{clip}.mp4", clip, 150)
        found = AnimalPrediction.joined(taskzoo.predict(task, tmp_path / f"{clip}.mp4"))
        frames = []
        for number, (peaks, ids) in enumerate(zip(found.peaks(), found.individual, strict=True)):
            true = arena_item(clip, number).animals
            poses = poses_of([each.labels for each in true], task.keypoint_names)
            distances = pose_distances(poses[:, None], peaks[None, ..., :2])
            distances[distances > 7] = np.nan
            frames.append(TrackedFrame([each.individual for each in true], ids[ids >= 0].tolist(), distances))
        switches, right, total = count_identities(frames)
        assert switches == 0 and 2 * right / total > 0.95, (clip, switches, 2 * right / total)


@pytest.mark.slow
def test_tracks_are_the_same_on_two_processes_and_after_a_kill(trained, cli, tmp_path):
    keys = [f"weights={trained.run_dir}/checkpoints/last.ckpt", f"input={trained.run_dir}/arena.mp4"]
    keys += ["task.animals=3", "overlay=false"]
    one, two, parts = (tmp_path / name for name in ("one", "two", "parts"))
    cli.run("predict", *keys, f"output={one}")
    assert len({row["individual"] for row in table(one / "keypoints.csv")}) == 3
    cli.run("predict", *keys, f"output={two}", ranks=2)
    command = ("predict", *keys, f"output={parts}", "resume=auto")
    assert cli.start(*command, patch=KILL_IN_THE_MIDDLE).wait().codes == [-9]
    assert "from an earlier predict" in cli.run(*command).output
    for other in (two, parts):
        assert table(other / "keypoints.csv") == table(one / "keypoints.csv")


KILL_IN_THE_MIDDLE = """
import os, signal
from taskzoo.tasks.keypoints import Keypoints
infer = Keypoints.infer
def infer_or_die(task, batch):
    if batch.origin[0].frames[0] > 200:
        os.kill(os.getpid(), signal.SIGKILL)
    return infer(task, batch)
Keypoints.infer = infer_or_die
"""
REPORT_PEAK = """
import resource
from taskzoo.tasks.keypoints.outputs.writer import KeypointWriter
finish = KeypointWriter.finish
def finish_and_report(*arguments):
    finish(*arguments)
    print(f"peak={resource.getrusage(resource.RUSAGE_SELF).ru_maxrss} kB", flush=True)
KeypointWriter.finish = finish_and_report
"""


@pytest.mark.slow
@pytest.mark.timeout(1800)
def test_memory_is_flat_from_1000_to_10000_frames(cli, tmp_path):
    keys = ["experiment=keypoints_animals", "preset=tiny", *TINY_ANIMALS, "model.head_width=4", "logger=none"]
    run = cli.run("train", *keys, f"run_dir={tmp_path / 'run'}").run_dir
    frames = [draw_arena(0, number).repeat(3, 2) for number in range(100)]
    peaks = []
    for count in (1000, 10_000):
        write_video(tmp_path / f"{count}.mp4", islice(cycle(frames), count))
        keys = [
            f"weights={run}/checkpoints/last.ckpt",
            f"input={tmp_path}/{count}.mp4",
            "data.val_batch_size=8",
            "task.animals=2",
            "overlay=false",
        ]
        done = cli.run("predict", *keys, f"output={tmp_path / str(count)}", patch=REPORT_PEAK)
        peaks.append(int(re.search(r"peak=(\d+) kB", done.output)[1]) / 1024)
    print(f"peaks in MB: {peaks}")
    # The 9,000 further frames are 690 MB of pixels, and 2 MB of points.
    assert peaks[1] - peaks[0] < 25, peaks
