"""The files of several animals' tracks, their overlays, and the frames that are picked for labelling."""

import csv

import numpy as np
import pytest
import torch
from PIL import Image

from taskzoo.core.outputs import OutputFolder, PredictOptions
from taskzoo.datamodules.keypoints import KeypointData, drawing
from taskzoo.datamodules.keypoints.batch import KeypointInput
from taskzoo.datamodules.keypoints.labels import Origin
from taskzoo.errors import UserError
from taskzoo.io.video import read_frames
from taskzoo.tasks.keypoints.findings import Namer
from taskzoo.tasks.keypoints.linking import Linking
from taskzoo.tasks.keypoints.outputs.writer import KeypointWriter, OutputSettings
from taskzoo.tasks.keypoints.pick import pick
from taskzoo.tasks.keypoints.prediction import AnimalPrediction
from tests.keypoints_data import open_data
from tests.tasks.test_keypoints_outputs import column, predict, rows, spots
from tests.videos import save_video

sio = pytest.importorskip("sleap_io")

NAMES = ["nose", "neck", "tail"]
BODY = np.array([[8.0, 0], [0, 1], [-8, -1]])
NAMER = Namer(NAMES, [], {"body": ["nose", "tail"]}, 0.05, drawing.palette(NAMES, {}), [["nose", "tail"]])


def walking(count, seed=0):
    """Return frames x 2 x 3 x (x, y, confidence) of two animals that pass each other."""
    along = np.linspace(15, 80, count)
    centres = np.stack([np.c_[along, np.full(count, 36)], np.c_[along[::-1], np.full(count, 56)]], 1)
    points = centres[:, :, None] + BODY + np.random.default_rng(seed).normal(0, 0.2, (count, 2, 3, 2))
    return np.concatenate([points, np.full((count, 2, 3, 1), 0.9)], -1)


def film(file, peaks):
    frames = [spots(*(each[1, :2].tolist() if each[:, 2].any() else None for each in two)) for two in peaks]
    return save_video(file, frames, "ffv1", "bgr0")


def write(output, file, peaks, overlay=False, formats=(), count=20, smooth=1, individuals=()):
    """Give the writer these answers, in slots that change from frame to frame."""
    order = np.random.default_rng(0).permuted(np.tile([0, 1], (len(peaks), 1)), axis=1)
    order[0] = 0, 1
    slots = torch.tensor(np.take_along_axis(peaks, order[..., None, None], 1)).float()
    score = slots[..., 2].amax(2)
    prediction = AnimalPrediction(slots[..., :2], slots[..., 2], score, torch.full(score.shape, -1))
    origin = Origin(file.stem, None if file.suffix == ".png" else (0, len(peaks)))
    names, files, origins = ([each] * len(peaks) for each in (file.stem, file, origin))
    batch = KeypointInput(names, *[None] * 4, torch.full((len(peaks), 2), np.nan), files, origins)
    folder = OutputFolder(output, options=PredictOptions(overlay=overlay))
    settings = OutputSettings(formats, count, smooth, individuals)
    writer = KeypointWriter(folder, None, NAMER, settings, Linking(None, 15, 0.05))
    records = writer.add(batch, prediction)
    writer.finish([writer.finish_video(file.stem, records)] if origin.frames else records)
    return output


@pytest.fixture(scope="module")
def tracked(tmp_path_factory):
    """The second animal is away in frames 4 and 5, both are in frame 8, and a tail is unsure in frame 2."""
    folder = tmp_path_factory.mktemp("tracked")
    peaks = walking(20)
    peaks[4:6, 1] = peaks[8] = 0
    peaks[2, 0, 2, 2] = 0.01
    video = film(folder / "walk.avi", peaks)
    out = write(folder / "out", video, peaks, True, ["coco", "dlc", "slp"], individuals=["Ann", "Bo"])
    return out, np.where(peaks[..., 2:] > 0, peaks, np.nan)


def test_each_table_has_every_animal_in_its_own_track(tracked):
    out, peaks = tracked
    second = rows(out / "keypoints.csv", individual="animal_1", keypoint="nose")
    seen = ~np.isnan(peaks[:, 1, 0, 0])
    assert column(second, "frame") == np.flatnonzero(seen).tolist()
    assert column(second, "x") == pytest.approx(peaks[seen, 1, 0, 0], abs=0.01)
    assert len(rows(out / "lengths.csv", individual="animal_1")) == seen.sum()
    table = list(csv.reader((out / "walk_tracks.csv").read_text().splitlines()))
    assert (table[1][1::9], table[2][1:10:3]) == (["animal_0", "animal_1"], NAMES)
    values = np.array([[float(cell or "nan") for cell in row[1:]] for row in table[4:]])
    np.testing.assert_allclose(values.reshape(peaks.shape), peaks - (0.5, 0.5, 0), atol=0.01)
    labels = sio.load_slp(out / "walk_tracks.slp")
    assert [track.name for track in labels.tracks] == [
        "animal_0",
        "animal_1",
    ] and not labels.user_labeled_frames
    sure = np.where(peaks[..., 2:] > 0.05, peaks[..., :2], np.nan)
    np.testing.assert_allclose(labels.numpy(), sure - 0.5, atol=1e-4)


@pytest.mark.parametrize("name, software", [("walk_tracks.csv", "DeepLabCut"), ("walk_tracks.slp", "SLEAP")])
def test_movement_opens_the_tracks(name, software, tracked):
    out, peaks = tracked
    poses = pytest.importorskip("movement.io").load_dataset(out / name, source_software=software, fps=10)
    np.testing.assert_allclose(
        poses.position.values[3:].transpose(0, 3, 2, 1), peaks[3:, ..., :2] - 0.5, atol=0.01
    )


@pytest.mark.parametrize("label_format", ["coco", "dlc", "slp"])
def test_drafts_read_back_as_training_data(label_format, tracked):
    out, peaks = tracked
    data, items = open_data(out, format=label_format)
    read = [(int(item.image_name.removesuffix(".png")[-6:]), item) for item in items]
    assert sorted(frame for frame, _ in read) == np.nonzero(peaks[:, :, 0, 2] > 0)[0].tolist()
    for frame, item in read:
        animal = int(item.annotation.points[0, 1] > 46)
        wanted = np.where(peaks[frame, animal, :, 2:] > 0.05, peaks[frame, animal, :, :2], np.nan)
        np.testing.assert_allclose(item.annotation.points, wanted, atol=0.01)
        assert label_format == "coco" or item.individual == ["Ann", "Bo"][animal]
    assert data.describe()["data_skeleton"] == [["nose", "tail"]]


def test_a_stills_animals_are_numbered_drawn_in_their_colours_and_read_back(tmp_path):
    Image.new("RGB", (96, 64)).save(tmp_path / "a.png")
    peaks = walking(1)
    out = write(tmp_path / "out", tmp_path / "a.png", peaks, overlay=True, formats=["slp"])
    assert [row["individual"] for row in rows(out / "keypoints.csv", keypoint="nose")] == [
        "animal_0",
        "animal_1",
    ]
    overlay = np.asarray(Image.open(out / "a_overlay.png"))
    for number, animal in enumerate(peaks[0]):
        ys, xs = np.nonzero((overlay == drawing.animal_colour(number)).all(2))
        in_legend = ys < 64
        assert in_legend.any() and abs(np.c_[xs, ys][~in_legend] / 5 - animal[1, :2]).max() < 10
    read = [item.annotation.points for item in open_data(out / "slp")[1]]
    np.testing.assert_allclose(read, peaks[0, ..., :2], atol=0.01)


def test_smoothing_keeps_to_one_animal_and_one_side_of_a_gap(tmp_path):
    peaks = walking(20)
    peaks[6:9, 1] = 0
    peaks[13, 1, 0, 1] += 6
    out = write(tmp_path / "out", film(tmp_path / "walk.avi", peaks), peaks, smooth=3)
    nose = rows(out / "keypoints.csv", individual="animal_1", keypoint="nose")
    assert column(nose, "x") == pytest.approx(peaks[peaks[:, 1, 0, 2] > 0, 1, 0, 0], abs=0.01)
    assert column(nose, "y") == pytest.approx([56] * 17, abs=1)


def picked(project):
    return [int(file.stem[3:]) for file in sorted(project.glob("labeled-data/*/*.png"))]


@pytest.mark.parametrize("seed", range(3))
def test_jumps_are_picked_and_empty_frames_are_not(seed, tmp_path):
    rng = np.random.default_rng(seed)
    jumps = sorted(rng.choice([*range(3, 18, 4), *range(38, 58, 4)], 3, replace=False).tolist())
    frames = [spots((10 + n, 55 if n in jumps else 12), (20 + n, 30)) for n in range(60)]
    frames[22:34] = rng.integers(0, 50, (12, 64, 96, 3), np.uint8)  # in which the network finds faint peaks
    video = save_video(tmp_path / "walk.avi", frames, "ffv1", "bgr0")
    keys = {"output_formats": ["dlc"], "options": {"overlay": False}, "smooth_frames": 3}
    assert picked(predict(tmp_path / "few", video, frames_to_correct=3, **keys) / "dlc") == jumps
    if not seed:
        all_frames = picked(predict(tmp_path / "all", video, frames_to_correct=55, **keys) / "dlc")
        assert all_frames == [*range(22), *range(34, 60)]


def test_a_lasting_fault_takes_few_picks_and_leaves_room_for_other_kinds(tmp_path):
    peaks = walking(80)
    peaks[5:25] = peaks[5]
    video = film(tmp_path / "walk.avi", peaks)
    peaks[5:25, 0, 2, 1] -= 12  # a pose that is implausible, but steady and sure
    peaks[45, 1, :, 2] = 0.4
    peaks[65, 0] = 0
    first, *others = picked(write(tmp_path / "out", video, peaks, formats=["dlc"], count=3) / "dlc")
    assert first in range(5, 25) and others == [45, 65]


@pytest.mark.parametrize("label_format", ["dlc", "slp"])
def test_a_first_set_has_one_frame_of_each_kind_and_no_empty_one(label_format, tmp_path):
    kinds = [0] * 12 + [None] * 8 + [1] * 3 + [2] * 9
    rng = np.random.default_rng(0)
    arena = rng.integers(0, 60, (64, 96, 3), np.uint8)
    places = (None if kind is None else (15 + 30 * kind + rng.random(), 30) for kind in kinds)
    frames = [arena + spots(place) // 2 + rng.integers(0, 4, arena.shape, np.uint8) for place in places]
    video = save_video(tmp_path / "walk.avi", frames, "ffv1", "bgr0")
    assert pick([video], tmp_path / "first", NAMES, ["Ann", "Bo"], 3, label_format) == 3
    if label_format == "dlc":
        numbers = picked(tmp_path / "first/dlc")
        image = Image.open(tmp_path / f"first/dlc/labeled-data/walk/img{numbers[1]:06d}.png")
        assert np.array_equal(image, list(read_frames(video))[numbers[1]])
        with pytest.raises(UserError, match="holds no data"):
            KeypointData(root=tmp_path / "first/dlc").prepare_training()
    else:
        labels = sio.load_slp(tmp_path / "first/slp/drafts.slp")
        numbers = [each.frame_idx for each in labels.suggestions]
        assert (labels.skeleton.node_names, [track.name for track in labels.tracks]) == (NAMES, ["Ann", "Bo"])
    assert [kinds[number] for number in numbers] == [0, 1, 2]
    with pytest.raises(UserError, match="may hold your labels"):
        pick([video], tmp_path / "first", NAMES, label_format=label_format)
