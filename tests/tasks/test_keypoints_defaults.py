"""Under default settings, keypoints leak no metadata, claim no false millimetres, and ignore no key."""

import json
from fractions import Fraction

import numpy as np
import pytest
import torch
from PIL import Image, ImageCms, ImageOps, PngImagePlugin

from taskzoo.core.data.samples import collate
from taskzoo.datamodules.keypoints import KeypointData
from taskzoo.errors import UserError
from taskzoo.io.images import jpeg
from taskzoo.models.hrnet import HRNet
from taskzoo.tasks.keypoints import Keypoints
from tests.dicom_files import M_MODE, changed, with_region
from tests.keypoints_data import SMALL, coco_set, open_data, point, save_image, save_json, thing, unity_folder
from tests.keypoints_formats import labels_of
from tests.runs import ROOT
from tests.tasks.test_keypoints_outputs import NAMES, FindsColours, column, predict, rows, spots

SECRET = "Hopper"


def everything_in(folder):
    return b"".join(file.read_bytes() for file in folder.rglob("*") if file.is_file())


def private_photo(path, orientation=1, **options):
    exif = Image.Exif()
    exif.update({274: orientation, 315: SECRET})
    exif.get_ifd(0x8825)[18] = SECRET  # among the GPS fields
    text = PngImagePlugin.PngInfo()
    text.add_text("Author", SECRET)
    image = Image.fromarray(spots((20, 20), (70, 40)))
    path.parent.mkdir(exist_ok=True)
    image.save(path, exif=exif, comment=SECRET, xmp=SECRET.encode(), pnginfo=text, **options)
    assert SECRET.encode() in path.read_bytes()
    return path


@pytest.mark.parametrize(
    ("name", "options", "draft"),
    [
        ("a.jpg", {}, "a.jpg"),
        ("a.jpg", {"orientation": 6}, "a.png"),
        ("a.jpg", {"format": "PNG"}, "a.png"),
        ("a.png", {}, "a.png"),
        ("a.webp", {"orientation": 3}, "a.png"),
    ],
)
def test_drafts_hold_a_photos_pixels_and_none_of_its_metadata(tmp_path, name, options, draft):
    photo = private_photo(tmp_path / "in" / name, **options)
    out = predict(tmp_path / "out", photo, output_formats=["coco", "dlc"])
    assert SECRET.encode() not in everything_in(out)
    shown = np.asarray(ImageOps.exif_transpose(Image.open(photo)))
    for label_format in ("coco", "dlc"):
        _, items = open_data(out / label_format)
        written = Image.open(items[0].files[0])
        assert items[0].files[0].name == draft and np.array_equal(written, shown) and not written.getexif()
        (((places),),) = labels_of(items).values()
        for channel, (x, y) in enumerate(places[each] for each in NAMES):
            assert shown[int(y), int(x), channel] > 200


@pytest.mark.parametrize(
    "options", [{}, {"progressive": True}, {"restart_marker_rows": 1}, {"keep_rgb": True}]
)
def test_a_jpeg_keeps_its_pixels_and_profile_and_loses_what_is_appended(tmp_path, options):
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    photo = private_photo(tmp_path / "a.jpg", icc_profile=profile, **options)
    (tmp_path / "b.jpg").write_bytes(plain := jpeg.without_metadata(photo.read_bytes() * 2))
    written = Image.open(tmp_path / "b.jpg")
    assert SECRET.encode() not in plain and len(plain) < photo.stat().st_size
    assert np.array_equal(written, Image.open(photo)) and written.info["icc_profile"] == profile


def test_a_drafts_box_turns_upright_with_its_photo(tmp_path):
    file = coco_set(tmp_path / "in", {"a.jpg": [thing()]}, about=lambda name: {"width": 96, "height": 64})
    private_photo(tmp_path / "in/a.jpg", orientation=6)
    out = predict(tmp_path / "out", file, framing="box", output_formats=["coco"])
    (annotation,) = json.loads((out / "coco/annotations.json").read_text())["annotations"]
    assert annotation["bbox"] == [19, 10, 40, 50] and annotation["area"] == 0.53 * 2000


def oblong_video(path):
    av = pytest.importorskip("av")
    with av.open(path, "w") as container:
        container.metadata["title"] = SECRET
        stream = container.add_stream("libx264", 10, width=96, height=64)
        stream.codec_context.sample_aspect_ratio = Fraction(2)
        frame = av.VideoFrame.from_ndarray(spots((20, 20), (50, 20)), "rgb24")
        container.mux([*stream.encode(frame), *stream.encode()])


def oblong_image(path):
    Image.fromarray(spots((20, 20), (50, 20))).save(path, dpi=(100, 200))


OBLONG = {
    "a.mp4": oblong_video,
    "a.png": oblong_image,
    "a.dcm": lambda path: changed(path, PixelSpacing=[1, 2]),
}


@pytest.mark.parametrize("name", OBLONG)
def test_oblong_pixels_need_two_values(tmp_path, name):
    OBLONG[name](file := tmp_path / name)
    with pytest.raises(UserError, match=r"2 times as wide as high.*data.pixel_spacing=\[x,y\]"):
        predict(tmp_path / "out", file, data={"pixel_spacing": 0.5})
    out = predict(tmp_path / "out", file, data={"pixel_spacing": [1, 0.5]}, output_formats=["coco"])
    red, green = (np.array([float(row["x"]), float(row["y"])]) for row in rows(out / "keypoints.csv"))
    (length,) = rows(out / "lengths.csv", unit="mm")
    assert float(length["value"]) == pytest.approx(np.hypot(*(red - green) * (1, 0.5)), abs=0.02)
    assert SECRET.encode() not in everything_in(out)


@pytest.mark.parametrize(
    ("ends", "typed", "value", "unit"),
    [
        ([(150, 20), (150, 60)], None, 16, "mm"),
        ([(150, 20), (150, 60)], [2, 2], 80, "mm"),
        ([(150, 120), (150, 160)], None, 40, "px"),
        ([(150, 120), (150, 160)], [2, 2], 40, "px"),
        ([(150, 60), (150, 100)], None, 40, "px"),
    ],
)
def test_millimetres_hold_only_inside_one_calibrated_region(tmp_path, ends, typed, value, unit):
    file = with_region(tmp_path / "in/a.dcm", *M_MODE, pixels=spots(*ends, size=(240, 320)))
    out = predict(tmp_path / "out", file, data={"pixel_spacing": typed})
    (length,) = rows(out / "lengths.csv")
    assert (float(length["value"]), length["unit"]) == (pytest.approx(value, abs=0.1), unit)

    data, (item,) = open_data(out, pixel_spacing=typed)
    assert data.load(item, 0, train=False).spacing.isfinite().all() == (unit == "mm")
    data.prepare_predicting([file])
    task = Keypoints(
        FindsColours(), keypoint_names=NAMES, lengths={"gap": NAMES}, targets={"dot_sd": 2}
    ).eval()
    found = task.infer(collate([data.dataset("predict")[0]]))
    assert (found.lengths.item(), found.length_units) == (pytest.approx(value, abs=0.1), [[unit]])


def test_weights_for_boxes_take_no_whole_frame_for_one(tmp_path):
    unity_folder(tmp_path)
    with pytest.raises(UserError, match="needs a box.*task.framing=fit.*data.image_is_box=true"):
        open_data(tmp_path, framing="box")
    with pytest.raises(UserError, match="needs a box.*COCO file.*data.image_is_box=true"):
        KeypointData(framing="box").prepare_predicting([tmp_path])
    data, _ = open_data(tmp_path, framing="box", image_is_box=True)
    data.prepare_predicting([tmp_path])
    stored = KeypointData(root=tmp_path, framing="box")
    stored.listing_rules = 1
    assert len(data.items["predict"]) == len(stored.find()["train"]) == 1


def test_the_drafts_of_whole_frames_are_no_boxes(tmp_path):
    drafts = predict(tmp_path / "out", private_photo(tmp_path / "in/a.png"), output_formats=["coco"]) / "coco"
    data, (item,) = open_data(drafts)
    assert data.framing == "fit" and item.annotation.area == pytest.approx(0.53 * 50 * 20, rel=0.01)
    with pytest.raises(UserError, match="needs a box"):
        open_data(drafts, framing="box")
    with pytest.raises(
        UserError, match="holds several sets of labels.*data.format=unity or data.format=coco"
    ):
        open_data(drafts.parent)


def test_a_key_that_yolos_file_repeats_is_named(tmp_path):
    (tmp_path / "data.yaml").write_text("train: .\nkpt_shape: [1, 2]\ntrain: other")
    with pytest.raises(UserError, match="data.yaml: the key 'train' is there 2 times"):
        open_data(tmp_path)


def test_resuming_follows_a_corrected_spacing_and_keeps_corrected_labels(cli, tmp_path):
    save_image(tmp_path / "in/a.png")
    weights = ROOT / "tests/fixtures/format2/keypoints.safetensors"
    keys = [f"weights={weights}", f"input={tmp_path / 'in'}", f"output={tmp_path / 'out'}", "resume=auto"]
    keys += ["task.min_confidence=0", "task.output_formats=[dlc]"]

    def set_spacing(cm):
        (tmp_path / "in/01_database_physical.csv").write_text(
            f"FileHash,PhysicalDeltaX,PhysicalDeltaY\na,{cm},{cm}"
        )

    lengths = []
    for cm in (0.1, 0.2):
        set_spacing(cm)
        cli.run("predict", *keys)
        lengths.append(np.array(column(rows(tmp_path / "out/lengths.csv"), "value")))
    assert lengths[0].any() and lengths[1] == pytest.approx(2 * lengths[0], rel=0.01)
    table = tmp_path / "out/dlc/labeled-data/images/CollectedData_taskzoo.csv"
    table.write_text("corrected")
    set_spacing(0.3)
    assert table.name in cli.fails("predict", *keys) and table.read_text() == "corrected"


def test_a_detectors_boxes_of_several_kinds_are_not_all_taken_for_ours(tmp_path):
    save_image(tmp_path / "1.png")
    boxes = [{"image_id": 1, "category_id": kind, "bbox": [kind, 5, 20, 20]} for kind in (1, 3)]
    with pytest.raises(UserError, match="2 categories.*data.labels_file"):
        KeypointData(framing="box").prepare_predicting([save_json(tmp_path / "found.json", boxes)])


def test_the_least_score_holds_in_a_coco_file_too(tmp_path):
    file = coco_set(tmp_path, {"a.png": [thing(score=0.9)], "b.png": [thing(score=0.1)]})
    data = KeypointData(framing="box", min_box_score=0.5)
    data.prepare_predicting([file])
    assert [item.name for item in data.items["predict"]] == ["a_0"]


def test_an_input_lists_the_neighbours_that_decide_its_result(tmp_path):
    files = [save_image(tmp_path / f"{number}.png") for number in range(3)]
    data = KeypointData(neighbour_offset=1)
    data.prepare_predicting(files[1:2])
    assert data.items["predict"][0].files == (files[1], files[0], files[2])


@pytest.mark.parametrize(
    ("key", "idle", "acting"),
    [
        ("box_padding", {"framing": "fit"}, {}),
        ("min_box_score", {"framing": "fit"}, {}),
        ("image_is_box", {"framing": "fit", "image_is_box": True}, {"image_is_box": True}),
        ("train_size", {"train_size": 256}, {"train_size": 128}),
        ("augmentation", {"augment": False}, {}),
        ("augmentation.rotation", {"any_heading": True}, {}),
        ("augmentation.blank_middle", {}, {"neighbour_offset": 1}),
        ("any_heading", {"augment": False, "any_heading": True}, {"augment": False}),
        ("flip", {"augment": False, "flip": True}, {"augment": False, "flip": False}),
        ("flip_pairs", {"flip": False}, {}),
        ("spacing_file", {"pixel_spacing": 1}, {}),
        ("pixel_spacing", {"root": None, "demo": True}, {}),
        ("demo_count", {}, {"root": None, "demo": True}),
        ("task.oks_sigmas", {"root": None, "demo": True}, {}),
        ("task.neighbour_offset", {"neighbour_offset": 5}, {"neighbour_offset": 1}),
    ],
)
def test_keys_that_the_data_leaves_without_effect(tmp_path, key, idle, acting):
    coco_set(tmp_path, {f"{video}/{number}.png": [thing()] for video in "ab" for number in range(2)})
    for arguments in (idle, acting):
        data = KeypointData(**{"root": tmp_path, "demo_count": 20} | arguments)
        data.prepare_training()
        assert (key in data.idle_arguments()) == (arguments is idle)


@pytest.mark.parametrize(
    ("key", "idle", "acting"),
    [
        ("targets.curve_sd", {}, {"curve_names": ["b"]}),
        ("targets.dot_sd", {"curve_names": ["a", "b"]}, {}),
        ("targets.dot_weight", {}, {"losses": {"clamp": 1, "sum": 0}}),
        ("log_lengths", {"log_lengths": True}, {"log_lengths": True, "lengths": {"gap": ["a", "b"]}}),
        ("frames_to_correct", {}, {"output_formats": ["dlc"]}),
        ("colours.c", {"colours": {"c": [1, 0, 0]}}, {"colours": {"a": [1, 0, 0]}}),
    ],
)
def test_keys_that_the_task_leaves_without_effect(key, idle, acting):
    for arguments in (idle, acting):
        task = Keypoints(HRNet(2, **SMALL), keypoint_names=["a", "b"], **arguments)
        assert (key in task.idle_arguments()) == (arguments is idle)


def test_a_misspelt_name_reaches_the_task_that_refuses_it(tmp_path):
    unity_folder(tmp_path)
    described = open_data(tmp_path, curve_names=["curve-wall", "wal"], colours={"wal": [1, 0, 0]})[
        0
    ].describe()
    assert "wal" in described["curve_names"] and "wal" in described["colours"]


def test_fine_tuning_keeps_the_entries_whose_keypoints_remain():
    earlier = {
        "lengths": {"body": ["nose", "tail"], "head": ["nose", "ear"]},
        "skeleton": [["nose", "tail"], ["nose", "ear"]],
        "curve_anchors": {"back": ["nose", "tail"], "gone": []},
        "oks_sigmas": {"nose": 0.1, "ear": 0.2},
        "colours": {"nose": [1, 0, 0], "tail": [1, 0, 0], "ear": [1, 0, 0]},
    }
    args = {
        "keypoint_names": ["nose", "tail", "back"],
        "curve_names": ["back"],
        "colours": {"tail": [0, 1, 0]},
    }
    assert Keypoints.adapt_arguments(args, earlier) == {
        "lengths": {"body": ["nose", "tail"]},
        "skeleton": [["nose", "tail"]],
        "curve_anchors": {"back": ["nose", "tail"]},
        "oks_sigmas": {"nose": 0.1},
        "colours": {"nose": [1, 0, 0], "tail": [0, 1, 0]},
    }
    assert "lengths" not in Keypoints.adapt_arguments(args | {"lengths": {}}, earlier)


def test_fine_tuning_keeps_what_the_weights_mean(cli, tmp_path):
    frames = [save_image(tmp_path / f"data/{name}.png", seed=ord(name)) for name in "abcd"]
    labels = {each.name: {"labels": {"nose": point(9, 9), "tail": point(50, 40)}} for each in frames}
    save_json(tmp_path / "data/labels.json", labels)
    shared = [f"data.root={tmp_path / 'data'}", "trainer.max_steps=1"]
    meaning = ["task.framing=fit", "task.lengths={body:[nose,tail]}", "task.targets.dot_sd=3"]
    cli.run("train", "task=keypoints", "preset=tiny", *shared, *meaning, f"run_dir={tmp_path / 'first'}")
    weights = f"weights={tmp_path / 'first/checkpoints/last.ckpt'}"
    tuned = cli.run("train", weights, *shared, "optimizer.lr=1e-9", f"run_dir={tmp_path / 'second'}")
    saved = torch.load(tmp_path / "second/checkpoints/last.ckpt", weights_only=True)["taskzoo"]
    task, data = saved["task"]["args"], saved["data"]["args"]
    assert (task["framing"], task["targets"]["dot_sd"], data["crop_size"]) == ("fit", 3, 64)
    assert "body_error_px" in tuned.result["metrics"]
