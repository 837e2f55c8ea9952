"""SLEAP's files, written by sleap-io, and DeepLabCut projects that people have worked in."""

import logging
import select
import shutil
import socket

import numpy as np
import pytest
from PIL import Image

from taskzoo.datamodules.keypoints import KeypointData, media
from taskzoo.errors import UserError
from tests import keypoints_formats as formats
from tests.dicom_files import example
from tests.keypoints_data import open_data, save_image
from tests.keypoints_formats import NAMES, assert_same, labels_of, random_set
from tests.videos import save_video

sio = pytest.importorskip("sleap_io")

RNG = np.random.default_rng(0)
FRAMES = RNG.integers(0, 256, (12, 48, 64, 3), np.uint8)
POINTS = RNG.uniform(2, 46, (12, 2, len(NAMES), 2))
POINTS[1, 0, 2] = np.nan


def project(video, frames=range(12)):
    """Two tracked animals in each frame of a video, which need not exist."""
    skeleton = sio.Skeleton(list(NAMES), edges=[("nose", "tail")], symmetries=[("left_ear", "right_ear")])
    tracks = [sio.Track("female"), sio.Track("male")]
    video = video if isinstance(video, sio.Video) else sio.Video(video, open_backend=False)
    return sio.Labels(
        [
            sio.LabeledFrame(
                video,
                number,
                [
                    sio.Instance.from_numpy(points, skeleton, track=track)
                    for points, track in zip(POINTS[number], tracks, strict=True)
                ],
            )
            for number in frames
        ]
    )


def save(labels, file, **arguments):
    file.parent.mkdir(parents=True, exist_ok=True)
    sio.save_slp(labels, str(file), verbose=False, **arguments)


@pytest.fixture
def video(tmp_path):
    (tmp_path / "videos").mkdir()
    return save_video(tmp_path / "videos" / "walk.avi", list(FRAMES), "ffv1", "bgr0")


def assert_read(data, items, frames=range(12)):
    assert [(item.frame, item.individual) for item in items] == [
        (number, name) for number in frames for name in ("female", "male")
    ]
    points = np.stack([item.annotation.points for item in items])
    np.testing.assert_allclose(points, POINTS[list(frames)].reshape(points.shape) + 0.5)
    for item, keep in zip(items[::-3], [True, False] * len(items), strict=False):
        assert np.array_equal(data.reader.read(item, keep)[0][0], FRAMES[item.frame])


def test_an_address_only_lends_its_name(video, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as server:
        save(project(f"http://127.0.0.1:{server.getsockname()[1]}/a/walk.avi?key=1"), tmp_path / "labels.slp")
        assert_read(*open_data(tmp_path))
        assert not select.select([server], [], [], 0)[0], "something has connected"


@pytest.mark.parametrize("name", ["videos/walk.avi", r"D:\lab\walk.avi"])
def test_labels_find_their_video_where_it_has_moved(name, video, tmp_path, caplog):
    save(project(name), tmp_path / "labels.slp")
    data, items = open_data(tmp_path)
    assert_read(data, items)
    described = data.describe()
    assert (described["keypoint_names"], described["data_skeleton"]) == (NAMES, [["nose", "tail"]])
    assert not [record for record in caplog.records if record.levelno > logging.INFO]


def test_a_package_needs_no_video_and_keeps_its_colours_and_numbers(tmp_path):
    files = [str(tmp_path / f"{number:02d}.png") for number in range(12)]
    for file, pixels in zip(files, FRAMES, strict=True):
        Image.fromarray(pixels).save(file)
    labels = project(sio.Video.from_filename(files), [2, 5, 11])
    save(labels, tmp_path / "stills.slp")
    assert [item.files[0].name for item in open_data(tmp_path)[1][::2]] == ["02.png", "05.png", "11.png"]
    save(labels, tmp_path / "sent" / "labels.pkg.slp", embed="user")
    assert_read(*open_data(tmp_path / "sent"), [2, 5, 11])


def test_a_videos_end_validates_after_a_gap_and_two_roots_may_share_a_video(video, tmp_path):
    save(project(str(video), range(8)), tmp_path / "first" / "labels.slp")
    save(project(str(video), range(9, 12)), tmp_path / "last" / "labels.slp")
    save(project(str(video)), tmp_path / "all" / "labels.slp")
    for keys in ({"root": tmp_path / "all"}, {"root": tmp_path / "first", "val_root": tmp_path / "last"}):
        data = KeypointData(crop_size=64, val_fraction=0.25, **keys)
        data.prepare_training()
        frames = {split: sorted({item.frame for item in data.items[split]}) for split in ("train", "val")}
        assert frames == {"train": list(range(8)), "val": [9, 10, 11]}


def test_a_cines_frames_can_be_labelled(tmp_path):
    cine = shutil.copy(example("examples_ybr_color.dcm"), tmp_path / "loop.dcm")
    save(project("loop.dcm", [3, 9]), tmp_path / "labels.slp")
    data, items = open_data(tmp_path)
    assert np.array_equal(data.reader.read(items[-1])[0][0], media.read(cine, 9).pixels)


def test_predictions_are_no_labels_and_an_empty_frame_is_one(video, tmp_path, caplog):
    labels = project(str(video), [0, 1])
    guess = sio.PredictedInstance.from_numpy(POINTS[5, 0], labels.skeleton, score=1)
    guessed = sio.LabeledFrame(labels.video, 5, [guess])
    labels.extend([guessed, sio.LabeledFrame(labels.video, 7, [], is_negative=True)])
    save(labels, tmp_path / "labels.slp")
    assert_read(*open_data(tmp_path), [0, 1])
    data = KeypointData(root=tmp_path, framing="box", image_is_box=True)
    empty = data.find()["train"][-1]
    assert (empty.frame, empty.annotation, empty.labels) == (7, None, dict.fromkeys(NAMES, ()))
    save(sio.Labels([guessed]), tmp_path / "labels.slp")
    with pytest.raises(UserError, match="predictions are no labels"):
        open_data(tmp_path)


def test_the_last_version_is_read_and_no_file_is_passed_over_in_silence(video, tmp_path, caplog):
    save(project(str(video), [0]), tmp_path / "labels.v009.slp")
    save(project(str(video), [0, 1]), tmp_path / "labels.v010.slp")
    assert_read(*open_data(tmp_path), [0, 1])
    assert "1 SLEAP file(s) are not read: labels.v009.slp" in caplog.text
    formats.coco(tmp_path, random_set(0))
    open_data(tmp_path)
    assert "2 SLEAP file(s) are not read" in caplog.text


def test_what_is_missing_or_damaged_is_named(video, tmp_path):
    save(project("gone.mp4"), tmp_path / "labels.slp")
    with pytest.raises(UserError, match=r"1 problem.*\n.*gone.mp4.*no such video"):
        open_data(tmp_path)
    save(
        project(str(save_video(tmp_path / "cut.avi", list(FRAMES[:11]), "ffv1", "bgr0"))),
        tmp_path / "labels.slp",
    )
    with pytest.raises(UserError, match="cut.avi has no frame 11"):
        open_data(tmp_path)
    (tmp_path / "labels.slp").write_bytes((tmp_path / "labels.slp").read_bytes()[:900])
    with pytest.raises(UserError, match="labels.slp: sleap-io cannot read it"):
        open_data(tmp_path)


@pytest.mark.parametrize("name", ["for Bo.csv", "CollectedData_ada.csv", "CollectedData_ada - Copy.csv"])
def test_a_stray_copy_of_a_table_displaces_nothing(name, tmp_path, caplog):
    images = random_set(0)
    shutil.copy(formats.dlc(tmp_path, images), tmp_path / name)
    assert_same(labels_of(open_data(tmp_path)[1]), images)
    assert f"are not read: {name}" in caplog.text


@pytest.mark.parametrize("write", [formats.dlc, formats.lightning_pose])
def test_drafts_that_are_moved_into_a_project_are_found_and_yield_to_its_own_labels(write, tmp_path):
    images = random_set(0)
    write(tmp_path / "project", images)
    first, second, third, _ = random_set(1).values()
    drafts = {"day1/img01.png": first, "day1/img07.png": second, "day3/img01.png": third}
    formats.dlc(tmp_path / "drafts", drafts)
    for table in list((tmp_path / "drafts").rglob("*.csv")):
        table.rename(table.with_name(f"CollectedData_taskzoo{'_round2' * ('day3' in table.parts)}.csv"))
    shutil.copytree(tmp_path / "drafts/labeled-data", tmp_path / "project/labeled-data", dirs_exist_ok=True)
    assert_same(labels_of(open_data(tmp_path / "project")[1]), drafts | images)


def test_individuals_keep_their_names_and_unique_bodyparts_are_no_animal(tmp_path, caplog):
    save_image(tmp_path / "labeled-data/day/a.png")
    (tmp_path / "labeled-data/day/CollectedData_ada.csv").write_text(
        "scorer,ada,ada,ada,ada,ada,ada\nindividuals,Ann,Ann,007,007,single,single\n"
        "bodyparts,nose,nose,nose,nose,corner,corner\ncoords,x,y,x,y,x,y\nlabeled-data/day/a.png,5,6,30,40,2,2\n"
    )
    data = KeypointData(root=tmp_path, framing="box", image_is_box=True)
    assert [item.individual for item in data.find()["train"]] == ["Ann", "007"]
    assert data.describe()["data_individuals"] == ["Ann", "007"]
    assert data.schema.names == ["nose"] and "belong to no animal and are left out: corner" in caplog.text
    table = tmp_path / "labeled-data/day/CollectedData_ada.csv"
    table.write_text(table.read_text().replace("007", "Ann").replace("nose,nose,corner", "tail,tail,corner"))
    for animals, names in ((None, {"nose", "tail", "corner"}), ("auto", {"nose", "tail"})):
        (item,) = KeypointData(root=tmp_path, animals=animals).discover(tmp_path)["train"]
        assert item.labels.keys() == names
