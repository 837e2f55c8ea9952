"""Label files and spacing tables as users have them, each against its clean twin or its message."""

import contextlib
import json
import random

import numpy as np
import pytest
import torch
from PIL import Image

from taskzoo.datamodules.keypoints import KeypointData
from taskzoo.errors import UserError
from tests.keypoints_data import (
    FRAME,
    NAMES,
    VIDEO,
    coco_contents,
    open_data,
    point,
    save_image,
    save_json,
    unity_folder,
    unity_labels,
)

HEADER = "FileHash,PhysicalDeltaX,PhysicalDeltaY"


def only_sample(root, **arguments):
    data, (item,) = open_data(root, **arguments)
    return data.load(item, 0, train=False)


def assert_same(first, second):
    for ours, theirs in zip(first, second, strict=True):
        if isinstance(ours, torch.Tensor):
            torch.testing.assert_close(ours, theirs, rtol=0, atol=1e-6, equal_nan=True)


def coco_folder(root, change=None, file="labels.json", image="shots/a.png"):
    contents = coco_contents()
    if change:
        change(contents)
    save_image(root / image, seed=0)
    return save_json(root / file, contents)


def annotation(**changes):
    return lambda contents: contents["annotations"][0].update(changes)


def image(**changes):
    return lambda contents: contents["images"][0].update(changes)


def relabel(name, label):
    return lambda root: unity_folder(root, unity_labels() | {name: label})


def recode(make, encoding):
    def write(root):
        file = make(root)
        file.write_bytes(file.read_text().replace("\n", "\r\n").encode(encoding))

    return write


def resave(convert):
    def write(root):
        unity_folder(root)
        file = next(root.rglob("*.png"))
        convert(Image.open(file)).save(file)

    return write


UNITY_TWINS = {
    "public release": lambda root: unity_folder(root, file="labels/labels-train.json"),
    "one file": lambda root: unity_folder(root, file="labels/labels-all.json"),
    "flat": lambda root: unity_folder(root, file="Labels.JSON"),
    "byte-order mark": recode(unity_folder, "utf-8-sig"),
    "utf-16": recode(unity_folder, "utf-16"),
    "windows path": lambda root: unity_folder(root, frame=f"C:\\echo\\{FRAME}"),
    "copy mark": lambda root: unity_folder(root, frame=FRAME.replace(".png", "_(2).dcm.png")),
    "no suffix": lambda root: unity_folder(root, frame=FRAME[:-4]),
    "numbers": relabel("lv-pw-top", {"type": "point", "x": 50.5, "y": 50.25}),
    "number lists": relabel("curve-wall", {"type": "curve", "x": [10, 40, "70"], "y": [40, 55, 45]}),
    "decimal commas": relabel("lv-pw-top", point("50,5", "50,25")),
    "letter case": relabel("lv-pw-top", {"Type": " POINT", "X": "50.5", "Y": "50.25"}),
    "count beats type": relabel("lv-pw-top", point(50.5, 50.25) | {"type": "curve"}),
    "instance list": relabel("lv-pw-top", [point(50.5, 50.25) | {"straight_segment": "0"}]),
    "first instance decides": relabel("gone", [{"type": "off"}, point(1, 1)]),
    "no type": relabel("lv-pw-top", {"x": "50.5", "y": "50.25"}),
    "curve without type": relabel("curve-wall", {"type": "", "x": "10 40 70", "y": "40 55 45"}),
    "no type or position": relabel("unclear", {"x": " ", "y": ""}),
    "null": relabel("unclear", None),
    "not finite": relabel("unclear", point("nan", 3)),
    "rgba": resave(lambda picture: picture.convert("RGBA")),
    "palette": resave(lambda picture: picture.convert("P")),
    "16 bits": resave(lambda picture: Image.fromarray(np.array(picture).astype(np.uint16) * 257)),
}
COCO_TWINS = {
    "coco": lambda root: coco_folder(
        root, file="annotations/person_keypoints_val2017.json", image="val2017/shots/a.png"
    ),
    "cvat": lambda root: coco_folder(
        root, file="annotations/person_keypoints_default.json", image="images/default/shots/a.png"
    ),
    "split folder": lambda root: coco_folder(
        root, file="train/_annotations.coco.json", image="train/shots/a.png"
    ),
    "moved image": lambda root: coco_folder(root, image="größe [1], a=b/A.PNG"),
    "utf-16": recode(coco_folder, "utf-16"),
    "windows path": lambda root: coco_folder(root, image(file_name="shots\\a.png")),
    "strings": lambda root: coco_folder(
        root,
        annotation(image_id="7", category_id="1", iscrowd="0", keypoints="20.5 10.5 2 45.5 12.5 1 0 0 0"),
    ),
    "nested": lambda root: coco_folder(
        root, annotation(keypoints=[[20.5, 10.5, 2], [45.5, 12.5, 1], [0, 0, 0]])
    ),
    "spare name": lambda root: coco_folder(root, annotation(keypoints=[20.5, 10.5, 2, 45.5, 12.5, 1])),
    "floats": lambda root: coco_folder(root, image(id=7.0, width="80", height=60.0)),
    "no size": lambda root: coco_folder(root, image(width=0, height=None)),
    "hidden point": lambda root: coco_folder(
        root, annotation(keypoints=[20.5, 10.5, 2, 45.5, 12.5, 1, 9, 9, 0])
    ),
}


@pytest.mark.parametrize(
    ("clean", "twin"),
    [pytest.param(unity_folder, each, id=f"unity {name}") for name, each in UNITY_TWINS.items()]
    + [pytest.param(coco_folder, each, id=f"coco {name}") for name, each in COCO_TWINS.items()],
)
def test_a_form_reads_like_its_clean_twin(tmp_path, clean, twin):
    clean(tmp_path / "clean")
    twin(tmp_path / "twin")
    assert_same(only_sample(tmp_path / "clean"), only_sample(tmp_path / "twin"))


def test_label_types_become_targets_and_masks(tmp_path):
    unity_folder(tmp_path)
    data, (item,) = open_data(tmp_path)
    sample = data.load(item, 0, train=False)
    assert data.describe()["keypoint_names"] == NAMES and data.describe()["curve_names"] == ["curve-wall"]
    assert sample.points[:2].tolist() == [[20.5, 10.25], [50.5, 50.25]] and sample.points[2:].isnan().all()
    assert sample.known.tolist() == [True, True, True, True, False]
    assert sample.absent.tolist() == [False, False, False, True, False]
    assert (sample.targets_half.amax((1, 2)) > 240).tolist() == [True, True, True, False, False]
    assert sample.weights_half.numel() == 0
    chosen = only_sample(tmp_path, losses={"clamp": 1, "sum": 0}, loss_keypoints=["curve-wall"])
    assert torch.equal(chosen.targets_half, sample.targets_half[2:3]) and chosen.weights_half.max() in (
        19,
        20,
    )


def cut_off(root):
    file = unity_folder(root)
    file.write_text(file.read_text().split("50.25")[0])


def damage_image(keep):
    def write(root):
        unity_folder(root)
        file = next(root.rglob("*.png"))
        file.write_bytes(file.read_bytes()[:keep]) if keep is not None else file.unlink()

    return write


def twice(root):
    save_json(root / "labels.json", {"a.png": {"labels": unity_labels()}})
    save_image(root / "one/a.png")
    save_image(root / "two/a.png")


WHERE = f"labels-train.json, frame {FRAME}, keypoint lv-pw-top: "
MESSAGES = {
    "type": (relabel("lv-pw-top", point(1, 1) | {"type": "piont"}), WHERE + "unknown label type.*point"),
    "counts": (relabel("lv-pw-top", point("1 2 3", "1 2")), WHERE + "it has 3 x and 2 y"),
    "word": (relabel("lv-pw-top", point("left", 2)), WHERE + ".*not a number"),
    "flags": (relabel("lv-pw-top", [point(1, 2) | {"straight_segment": "0 1"}]), WHERE + ".*flags"),
    "far away": (relabel("lv-pw-top", point(1e9, 2)), "keypoint lv-pw-top: the label lies far outside"),
    "cut off": (cut_off, f"labels-train.json.*cut off.*frame {FRAME}, at keypoint lv-pw-top"),
    "missing frame": (damage_image(None), f"labels-train.json, frame {FRAME}: there is no such image"),
    "halved frame": (damage_image(2000), FRAME),
    "empty frame": (damage_image(0), FRAME),
    "two candidates": (twice, "it may be .*one.* or .*two"),
    "nested": (lambda root: (root / "labels.json").write_text("[" * 100_000), "nested deeper"),
    "no labels": (lambda root: save_image(root / "a.png"), "holds no keypoint labels"),
    "coco counts": (
        lambda root: coco_folder(root, annotation(keypoints=[1, 2, 2, 3])),
        "labels.json, image shots/a.png, annotation 3: it has 4 keypoint values.*right_eye",
    ),
    "coco null": (
        lambda root: coco_folder(root, annotation(keypoints=[1, None, 2] + [0] * 6)),
        "annotation 3: keypoint left_eye needs a finite",
    ),
    "coco image": (lambda root: coco_folder(root, annotation(image_id=8)), "annotation 3: no image has"),
    "coco resized": (lambda root: coco_folder(root, image(width=160, height=120)), "made on 160 x 120"),
    "coco two files": (
        lambda root: [coco_folder(root, file=name) for name in ("a.json", "b.json")],
        "may both be the train labels",
    ),
}


@pytest.mark.parametrize(("make", "message"), MESSAGES.values(), ids=MESSAGES)
def test_a_fault_is_named_before_training(tmp_path, make, message):
    make(tmp_path)
    with pytest.raises(UserError, match=message):
        open_data(tmp_path)


def test_every_bad_frame_is_listed_and_can_be_skipped(tmp_path):
    frames = {
        f"{n}.png": {"labels": {"a": point(5, 5) | {"type": "dot" if n < 2 else "point"}}} for n in range(5)
    }
    for name in frames:
        save_image(tmp_path / name)
    save_json(tmp_path / "labels.json", frames)
    data, items = open_data(tmp_path, on_error="skip")
    assert [item.name for item in items] == ["2.png", "3.png", "4.png"] and len(data.problems) == 2


SPACING_TWINS = {
    "plain": f"{HEADER}\n{VIDEO},0.025,0.05\n".encode(),
    "semicolons": f"{HEADER.replace(',', ';')}\r\n{VIDEO};0,025;0,05\r\n".encode("utf-8-sig"),
    "title and blanks": f"Sizes\n\n{HEADER.lower()}\n,,\nother,,\n{VIDEO.upper()},2.5e-2,.05\n".encode(),
    "utf-16 tabs": f"n\tPhysicalDeltaY\tFileHash\tPhysicalDeltaX\n1\t0.05\t{VIDEO}\t0.025".encode("utf-16"),
    "by image": f"{HEADER}\n{VIDEO},1,1\n12\\{FRAME},0.025,0.05\n".encode(),
}


@pytest.mark.parametrize("table", SPACING_TWINS.values(), ids=SPACING_TWINS)
def test_spacing_tables(tmp_path, table):
    unity_folder(tmp_path)
    (tmp_path / "01_database_physical.csv").write_bytes(table)
    assert only_sample(tmp_path).spacing.tolist() == [0.25, 0.5]


def test_doubtful_spacing_is_never_used(tmp_path, caplog):
    unity_folder(tmp_path)
    table = tmp_path / "01_database_physical.csv"
    for rows in (f"{VIDEO},0,0.05", f"{VIDEO},0.02,0.02\n{VIDEO},0.03,0.03\n{VIDEO},0.02,0.02"):
        caplog.clear()
        table.write_text(f"{HEADER}\n{rows}")
        assert only_sample(tmp_path).spacing.isnan().all() and "in px" in caplog.text
    assert only_sample(tmp_path, pixel_spacing=0.5).spacing.tolist() == [0.5, 0.5]
    table.write_text(f"{HEADER}\n{VIDEO},0.2 mm,0.05")
    with pytest.raises(UserError, match=f"physical.csv, row {VIDEO}.*not a number"):
        only_sample(tmp_path)


ODD_VALUES = [
    None,
    True,
    -1,
    0,
    1e308,
    10**400,
    float("nan"),
    "",
    "x",
    "1 2",
    "a\0b",
    "x" * 5000,
    [],
    [[1]],
    {},
]


def alter(contents, rng):
    """Replace or remove one value somewhere in parsed JSON."""
    key = rng.choice(list(contents) if isinstance(contents, dict) else range(len(contents)))
    if isinstance(contents[key], dict | list) and contents[key] and rng.random() < 0.85:
        alter(contents[key], rng)
    elif rng.random() < 0.2:
        del contents[key]
    else:
        contents[key] = rng.choice([*ODD_VALUES, [rng.choice(ODD_VALUES)], {"type": rng.choice(ODD_VALUES)}])


def keys_file(root):
    unity_folder(root)
    return save_json(
        root / "labels/unity/keys.json", {name: {"rgb": "1 0 0", "type": "point"} for name in NAMES}
    )


def later_file(root):
    labels = {name: [label | {"straight_segment": ""}] for name, label in unity_labels().items()}
    labels["curve-wall"][0]["straight_segment"] = "1 0 0"
    return unity_folder(root, labels)


def spacing_file(root):
    unity_folder(root)
    (root / "01_database_physical.csv").write_bytes(SPACING_TWINS["semicolons"])
    return root / "01_database_physical.csv"


@pytest.mark.parametrize("make", [unity_folder, later_file, keys_file, coco_folder, spacing_file])
def test_damaged_files_give_sound_samples_or_our_own_error(tmp_path, make):
    file = make(tmp_path)
    rng = random.Random(0)
    original = file.read_bytes()
    read = 0
    for trial in range(240):
        if trial % 6 == 0:
            file.write_bytes(original[: rng.randrange(len(original))])
        elif trial % 6 == 1 or file.suffix == ".csv":
            place = rng.randrange(len(original))
            file.write_bytes(original[:place] + bytes([rng.randrange(256)]) + original[place + 1 :])
        else:
            contents = json.loads(original)
            alter(contents, rng)
            file.write_text(json.dumps(contents))
        with contextlib.suppress(UserError):
            data, items = open_data(tmp_path)
            for sample in (data.load(item, trial, train=trial % 2 == 0) for item in items):
                assert sample.image.isfinite().all() and sample.to_source.isfinite().all()
                assert not sample.points.isinf().any() and not (sample.spacing <= 0).any()
            assert trial % 6 or file.suffix == ".csv", "a cut-off JSON file was accepted"
            read += 1
    assert 0 < read < 240


def test_frames_of_a_video_stay_in_one_split(tmp_path):
    names = [f"01-{video:064x}-{frame:04d}.png" for video in range(6) for frame in range(3)]
    for name in names:
        save_image(tmp_path / "frames" / name, 8, 8)
    save_json(tmp_path / "labels.json", {name: {"labels": {"a": point(1, 1)}} for name in names})
    data = KeypointData(root=tmp_path, val_fraction=0.34)
    data.prepare_training()
    train, val = ({item.name[:67] for item in data.items[split]} for split in ("train", "val"))
    assert (len(train), len(val)) == (4, 2) and not train & val


def test_labels_are_matched_to_a_network_by_name(tmp_path, caplog):
    unity_folder(tmp_path)
    sample = only_sample(tmp_path, keypoint_names=["other", "lv-pw-top"])
    assert sample.known.tolist() == [False, True] and sample.points[1].tolist() == [50.5, 50.25]
    assert "lack these keypoints of the network: other" in caplog.text
    with pytest.raises(UserError, match="name none of the network's keypoints"):
        only_sample(tmp_path, keypoint_names=["1", "2"])


def test_coco_categories_and_whole_image_framing(tmp_path):
    def add_a_hand(contents):
        contents["categories"].append({"id": 2, "name": "hand", "keypoints": [1]})
        contents["annotations"].append({"id": 4, "image_id": 7, "category_id": 2, "keypoints": [5, 6, 2]})

    coco_folder(tmp_path, add_a_hand)
    data, (_, hand) = open_data(tmp_path, image_is_box=True)
    assert data.describe()["keypoint_names"] == ["face-left_eye", "face-right_eye", "face-nose", "hand-1"]
    assert data.load(hand, 0, train=False).known.tolist() == [False, False, False, True]
    with pytest.raises(UserError, match="one object per image, and it has 2"):
        open_data(tmp_path, framing="fit")


def test_the_sample_folders(shared):
    data = KeypointData(root=shared / "samples/unity")
    data.prepare_training()
    assert [len(data.items[split]) for split in ("train", "val")] == [4, 2]
    assert data.describe()["keypoint_count"] == 10 and data.describe()["colours"]["lv-ivs-top"] == [1, 0, 0]
    assert [item.spacing is None for item in data.items["train"]] == [False, False, False, True]
    earlier = data.load(data.items["train"][3], 0, train=False)
    later = only_sample(
        data.root, labels_file=data.root / "labels/unity/labels-later-format.json", crop_size=640
    )
    assert torch.equal(earlier.targets_half[:9], later.targets_half[:9])
    assert (
        0
        < (earlier.targets_half[9].int() - later.targets_half[9]).abs().sum()
        < later.targets_half[9].sum() / 3
    )

    data, items = open_data(shared / "samples/coco_keypoints")
    assert (
        len(items) == 12
        and len({item.source for item in items}) == 4
        and data.mirror["left_hip"] == "right_hip"
    )
