"""Double frames as labs name them, and the runs that their pairs belong to."""

from pathlib import Path

import pytest

from taskzoo.datamodules.flow.frame_sequences import pair_frames, runs_of
from taskzoo.errors import UserError
from taskzoo.io.files import natural_key

NAMINGS = [
    ("exp1_{:03}_a", "exp1_{:03}_b"),
    ("Pattern_{}_A", "Pattern_{}_B"),
    ("A{:03}a", "A{:03}b"),
    ("Run{:06}.T000.D000.P000.H001.LA", "Run{:06}.T000.D000.P000.H001.LB"),
    ("camA_{}_a_raw", "camA_{}_b_raw"),
    ("frameA_{:04}", "frameB_{:04}"),
    ("{:04}_frame_a_cam1", "{:04}_frame_b_cam1"),
    ("{:05}_img1", "{:05}_img2"),
    ("jet_{}_img1", "jet_{}_img2"),
    ("img1_{:04}", "img2_{:04}"),
    ("B{:05}_0", "B{:05}_1"),
    ("pair_{}_frame_01", "pair_{}_frame_02"),
]


def paired(stems, report=pytest.fail, listed=False, **options):
    frames = [(stem, Path("in", f"{stem}.tif")) for stem in sorted(stems, key=natural_key)]
    items = pair_frames(*((frames, []) if listed else ([], frames)), "consecutive", report, **options)
    return [tuple(file.relative_to("in").as_posix()[:-4] for file in item.files) for item in items]


@pytest.mark.parametrize("names", NAMINGS)
def test_no_pair_spans_two_double_frames(names, caplog):
    pairs = [tuple(name.format(number) for name in names) for number in (8, 9, 10, 12)]
    stems = [stem for pair in pairs for stem in pair]
    assert paired(stems) == paired(stems, listed=True) == pairs
    assert "WARNING" not in caplog.text
    assert paired([*stems, "background", "mask"]) == pairs and "Leaving out 2 image(s)" in caplog.text
    problems = []
    assert paired({*stems} - {pairs[0][1], pairs[2][0]}, problems.append) == pairs[1::2]
    assert [str(each).partition(".tif has no partner")[0][3:] for each in problems] == [
        pairs[0][0],
        pairs[2][1],
    ]
    assert runs_of([first for first, _ in pairs]) == [[first for first, _ in pairs]]


def test_a_counter_may_run_on_through_both_exposures():
    assert paired(["1_A", "2_B", "3_A", "4_B"]) == [("1_A", "2_B"), ("3_A", "4_B")]
    problems = []
    assert not paired(["1_A", "2_B", "3_A", "6_B"], problems.append) and len(problems) == 4


@pytest.mark.parametrize(
    "names", [("a_{}", "b_{}"), ("A/{}", "B/{}"), ("{}_camA", "{}_camB"), ("{}_cam_a", "{}_cam_b")]
)
def test_letters_that_may_be_cameras_stay_apart_and_stop_piv(names, caplog):
    stems = [name.format(number) for name in names for number in (1, 2)]
    assert paired(stems) == [tuple(stems[:2]), tuple(stems[2:])] and "data.pairing=ab" in caplog.text
    with pytest.raises(UserError, match="may be the two exposures.*data.pairing=ab"):
        paired(stems, is_piv=True)


@pytest.mark.parametrize("name", ["frame{}", "img_{}", "run1_frame{:02}", "frame_{}.5"])
def test_a_time_resolved_series_pairs_each_frame_with_the_next(name):
    stems = [name.format(number) for number in range(23)]
    assert paired(stems) == list(zip(stems, stems[1:], strict=False))


@pytest.mark.parametrize(
    "runs",
    [
        ["run1_1_a run1_2_a", "run2_1_a run2_2_a", "run3_1_a run3_2_a"],
        ["1_cam1_a 2_cam1_a", "1_cam2_a 2_cam2_a"],
        ["Re100/1 Re100/2", "Re200/1 Re200/2", "left_1 left_2"],
        ["img_1_t0.9 img_2_t1.4 img_3_t2.1"],
        ["c_2024-05-31_23-58-30 c_2024-05-31_23-59-00 c_2024-05-31_23-59-30 c_2024-06-01_00-00-00"],
    ],
)
def test_each_run_is_averaged_by_itself(runs):
    assert sorted(runs_of(" ".join(runs).split()[::-1])) == sorted(run.split() for run in runs)
