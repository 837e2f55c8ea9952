"""Images are flipped only where every keypoint's name then stays on its own side."""

import logging
import random

import pytest

from taskzoo.datamodules.keypoints import KeypointData
from taskzoo.datamodules.keypoints.mirror import mirrored_names
from taskzoo.errors import UserError
from tests.keypoints_data import coco_set, open_data, thing

PAIRS = [
    ("pawL", "pawR"),
    ("leftpaw", "rightpaw"),
    ("LHip", "RHip"),
    ("lknee", "rknee"),
    ("LF_paw", "RF_paw"),
    ("LR_hoof", "RR_hoof"),
    ("rear_left_hoof", "rear_right_hoof"),
    ("LeftRear", "RightRear"),
    ("wheel_fl", "wheel_fr"),
    ("forelegL1", "forelegR1"),
    ("paw1LH_top", "paw1RH_top"),
    ("FRONT LEFT", "FRONT RIGHT"),
    ("left_eye_left_corner", "right_eye_right_corner"),
    ("left_eye_right_corner", "right_eye_left_corner"),
]
MIDLINE = ["nose", "tailBase", "tailbase", "spine2", "mid_hip", "Head top", "root of tail", "rear"]
EARS = ["left_ear", "right_ear"]
UNSURE = {
    "whole body": [f"face-{number}" for number in range(68)],
    "numbers": ["paw1", "paw2"],
    "letters": ["pawA", "pawB"],
    "another language": ["pata_izquierda", "pata_derecha"],
    "numbered by the animal": ["paw1LH_top", "paw4RH_top"],
    "one side only": ["pawL"],
    "mixed spelling": ["left_paw", "pawR"],
}


def test_any_choice_of_pairs_and_midline_names_is_mirrored_rightly():
    rng = random.Random(0)
    for _ in range(100):
        pairs = rng.sample(PAIRS, rng.randint(1, len(PAIRS)))
        wanted = dict(pairs) | {right: left for left, right in pairs}
        wanted |= {name: name for name in rng.sample(MIDLINE, rng.randint(0, len(MIDLINE)))}
        names = rng.sample(list(wanted), len(wanted))
        assert mirrored_names(names, "auto", None) == wanted
        names.remove(rng.choice(rng.choice(pairs)))
        assert mirrored_names(names, "auto", None) is None


@pytest.mark.parametrize("names", UNSURE.values(), ids=UNSURE)
def test_names_that_may_have_a_side_prevent_flips(names, caplog):
    caplog.set_level(logging.INFO)
    assert mirrored_names(EARS + names, "auto", None) is None
    assert "not flipped" in caplog.text and names[0] in caplog.text and "data.flip_pairs" in caplog.text
    with pytest.raises(UserError, match=names[0]):
        mirrored_names(EARS + names, True, None)


@pytest.mark.parametrize("names", [["LV", "RV"], ["la_wall", "ra_wall"], ["Lung", "Rung"]])
def test_a_first_letter_alone_makes_no_pair(names):
    assert mirrored_names(names, "auto", None) is None


def test_rear_is_the_right_ear_only_among_such_names_and_in_a_stored_run():
    assert mirrored_names(["nose", "lear", "rear"], "auto", None)["rear"] == "lear"
    assert mirrored_names(["leye", "reye", "rear"], "auto", None) is None
    wheels = ["rear_left", "rear_right"]
    assert mirrored_names(wheels, "auto", None) == dict(zip(wheels, wheels[::-1], strict=True))
    assert mirrored_names(wheels, "auto", None, listing_rules=3) is None


def test_the_shared_case_of_rear_hooves(shared):
    mirror = open_data(shared / "cases/flips_rear/input")[0].mirror
    assert [mirror[f"{end}_left_hoof"] for end in ("front", "rear")] == [
        "front_right_hoof",
        "rear_right_hoof",
    ]


def test_an_unknown_name_is_flipped_only_on_request_or_in_an_old_run(tmp_path):
    coco_set(tmp_path, {name: [thing(3)] for name in ("a.png", "b.png")}, [*EARS, "logo"])

    def mirror(listing_rules=2, **arguments):
        data = KeypointData(root=tmp_path, **arguments)
        data.listing_rules = listing_rules
        data.prepare_training()
        return data.mirror

    wanted = {"left_ear": "right_ear", "right_ear": "left_ear", "logo": "logo"}
    assert mirror() is None
    assert mirror(flip=True) == mirror(flip_pairs=[EARS]) == mirror(listing_rules=1) == wanted


def test_stated_pairs_that_leave_out_a_side_stop_all_but_a_stored_run(tmp_path):
    coco_set(tmp_path, {name: [thing(4)] for name in ("a.png", "b.png")}, [*EARS, "pawL", "pawR"])
    with pytest.raises(UserError, match="data.flip_pairs leaves out 2 name.*pawL, pawR"):
        KeypointData(root=tmp_path, flip_pairs=[EARS]).prepare_training()
    meant = KeypointData(root=tmp_path, flip_pairs=[EARS, ["pawL", "pawL"], ["pawR", "pawR"]])
    stored = KeypointData(root=tmp_path, flip_pairs=[EARS])
    stored.listing_rules = 1
    for data in (meant, stored):
        data.prepare_training()
        assert (data.mirror["left_ear"], data.mirror["pawL"]) == ("right_ear", "pawL")


def test_every_target_stays_on_its_side_and_the_pairs_are_printed(tmp_path, caplog):
    caplog.set_level(logging.INFO)
    paws = thing(keypoints=[20, 15, 2, 50, 15, 2, 20, 35, 2, 50, 35, 2])
    coco_set(tmp_path, {name: [paws] for name in ("a.png", "b.png")}, [*EARS, "pawL", "pawR"])
    data = KeypointData(root=tmp_path, crop_size=64, augmentation={"rotation": 0, "scale": 0, "shift": 0})
    data.prepare_training()
    assert "left_ear <-> right_ear, pawL <-> pawR" in caplog.text
    samples = [data.load(data.items["train"][0], seed, train=True) for seed in range(16)]
    assert 0 < sum(bool(sample.to_source[0, 0] < 0) for sample in samples) < 16
    for sample in samples:
        columns = sample.targets_half.amax(1).argmax(1)
        assert (columns[::2] < columns[1::2]).all()
