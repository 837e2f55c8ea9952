"""Volumes, beats and their figures, against shapes whose answers are known in closed form."""

import numpy as np
import pytest

from taskzoo.errors import UserError
from taskzoo.measures import cardiac
from taskzoo.measures.beats import find_beats
from taskzoo.measures.cines import biplane, measure_cine


def half_ellipse(radius, length, count=201):
    angles = np.linspace(0, np.pi, count)
    return np.c_[radius * np.cos(angles), length * np.sin(angles)]


ED, ES = half_ellipse(25, 80), half_ellipse(18, 68)
CONE = np.array([[-25.0, 0], [0, 80], [25, 0]])


def as_traced(contour, rng):
    """Turn, move and mirror it, round it to a hundredth of an oblong pixel, and bring it back to mm."""
    angle = rng.uniform(0, 2 * np.pi)
    turn = np.array([[np.cos(angle), np.sin(angle)], [-np.sin(angle), np.cos(angle)]])
    spacing = rng.uniform(0.1, 2, 2)
    moved = (contour * (rng.choice([-1, 1]), 1)) @ turn + rng.uniform(-500, 500, 2)
    return (moved / spacing).round(2)[:: rng.choice([-1, 1])] * spacing


@pytest.mark.parametrize(
    ("contour", "area", "exact", "by_discs"),
    [(ED, 3141.59, 104.720, 104.752), (ES, 1922.65, 46.144, 46.158), (CONE, 2000, 52.360, 52.327)],
)
def test_volumes_hold_at_any_rotation_and_pixel_aspect(contour, area, exact, by_discs):
    assert cardiac.disc_volume(contour) == pytest.approx(by_discs, abs=0.01)
    rng = np.random.default_rng(0)
    for traced in (as_traced(contour, rng) for _ in range(50)):
        assert cardiac.disc_volume(traced) == pytest.approx(exact, rel=0.005)
        assert cardiac.area(traced) == pytest.approx(area, rel=0.001)


def test_biplane_takes_the_longer_axis():
    rng = np.random.default_rng(1)
    for length in (80, 70):
        views = as_traced(ED, rng), as_traced(half_ellipse(20, length), rng)
        assert cardiac.biplane_volume(*views) == pytest.approx(83.776, rel=0.005)


def test_the_figures_of_a_known_pair():
    assert round(cardiac.ejection_fraction(cardiac.disc_volume(ED), cardiac.disc_volume(ES)), 1) == 55.9
    assert round(cardiac.strain(ED, ES), 1) == -16.8
    assert cardiac.strain(CONE, 0.8 * CONE) == pytest.approx(-20)
    assert cardiac.curve_length(ED) == pytest.approx(176.456, abs=0.01)
    assert cardiac.area_length_volume(ED) == pytest.approx(104.720, abs=0.02)
    assert [cardiac.teichholz_volume(each) for each in (50, 35)] == pytest.approx([118.24, 50.87], abs=0.01)
    assert cardiac.fractional_shortening(50, 35) == pytest.approx(30)


def test_a_slab_counts_only_what_lies_inside_a_contour_with_two_tips():
    forked = [[-10, 0], [-10, 30], [-6, 30], [-6, 10], [-2, 10], [-2, 35], [0, 40], [2, 35], [2, 0], [10, 0]]
    assert cardiac.Discs.of(forked).widths[[2, 10]] == pytest.approx([12, 8])


def test_jitter_hardly_changes_the_strain():
    rng = np.random.default_rng(2)
    ed, es = (each + rng.normal(0, 0.5, each.shape) for each in (ED, ES))
    assert cardiac.percent_change(cardiac.curve_length(ed), cardiac.curve_length(es)) > -12
    assert cardiac.strain(ed, es) == pytest.approx(-16.8, abs=1)


@pytest.mark.parametrize("contour", [[], [[1, 2]], ED.T, [[0, 0], [np.nan, 1], [2, 0]]])
def test_what_is_no_contour_is_refused(contour):
    with pytest.raises(UserError, match="A contour must"):
        cardiac.disc_volume(contour)


def beating(period, first, last, ejected=0.5):
    """A volume from the phase `first` to `last`. It falls until 0.4, and pauses while it fills."""
    phases = np.arange(round(first * period), round(last * period) + 1) / period
    steps = np.interp(phases % 1, (0, 0.4, 0.6, 0.8, 1), range(5))
    eased = np.floor(steps) + (1 - np.cos(np.pi * (steps % 1))) / 2
    return 1 - ejected * np.interp(eased, range(5), (0, 1, 0.25, 0.2, 0))


@pytest.mark.parametrize("period", [10, 25, 80, 400])
def test_every_whole_beat_is_found_at_any_rate_and_no_other(period):
    rng = np.random.default_rng(period)
    for _ in range(10):
        first, count = round(rng.uniform(0.2, 0.9), 1), rng.integers(1, 6)
        sizes = beating(period, first, count + rng.uniform(0.5, 1.2), rng.uniform(0.25, 0.7))
        beats, found_period, note = find_beats(sizes * rng.normal(1, 0.005, len(sizes)))
        phases = first + np.array(beats) / period
        np.testing.assert_allclose(phases, np.arange(1, count + 1)[:, None] + (0, 0.4), atol=0.11)
        assert (
            "only one" in note if count == 1 else not note and found_period == pytest.approx(period, rel=0.1)
        )


def test_a_clip_that_starts_at_the_r_wave_has_its_first_beat():
    assert find_beats(beating(30, 0, 0.95)).beats == find_beats(beating(30, 0, 0.4)).beats == [(0, 12)]
    assert (
        find_beats(beating(30, 0.15, 0.95)).note == find_beats(beating(30, 0, 0.25)).note == "no whole beat"
    )


@pytest.mark.parametrize("end", ["first", "last"])
def test_a_weak_beat_at_either_end_counts_if_the_cine_shows_its_turn(end):
    sizes = beating(30, 0.4, 4)
    if end == "first":
        sizes[:30] = 0.5 + 0.7 * (sizes[:30] - 0.5)  # fills less
    else:
        sizes[78:] = 1 - 0.7 * (1 - sizes[78:])  # ejects less
    np.testing.assert_allclose(find_beats(sizes).beats, [(18, 30), (48, 60), (78, 90)], atol=1)


def test_an_ejection_that_the_cine_cuts_is_no_beat_though_noise_makes_a_turn():
    sizes = beating(30, 0.2, 3.2)
    sizes[:3], sizes[-3:] = sizes[3], sizes[-4]
    np.testing.assert_allclose(find_beats(sizes).beats, [(24, 36), (54, 66)], atol=1)


def test_a_wrong_frame_is_passed_over_and_a_gap_costs_only_its_beat():
    sizes = beating(30, 0.5, 4.7)
    sizes[[5, 50]] = 3, 0.01
    sizes[15] = sizes[83:92] = np.nan
    beats, period, note = find_beats(sizes)
    np.testing.assert_allclose(beats, [(15, 27), (45, 57), (105, 117)], atol=1)
    assert beats[0].ed != 15 and note.startswith("1 beat(s) left out") and period == pytest.approx(30, abs=1)


def test_what_does_not_beat_gets_a_reason_and_no_beat():
    rng = np.random.default_rng(3)
    unsure = np.where(np.arange(91) % 3, beating(30, 0, 3), np.nan)
    cases = [([1, 2, 1], "too few frames"), (unsure, "too few confident frames: 60 of 91, and 73")]
    cases += [(np.ones(50), "changes by less"), *((rng.normal(1, 0.1, 60), "jumps") for _ in range(20))]
    for sizes, reason in cases:
        rhythm = find_beats(sizes)
        assert not rhythm.beats and reason in rhythm.note
    assert len(find_beats(unsure, min_found=0.6).beats) == 3


def test_cines_give_figures_in_one_plane_and_in_two_and_need_a_scale_only_for_volumes():
    def cine(radius, period, scale=1, in_mm=True):
        shares = 2 * (1 - beating(period, 0.5, 2.7))
        contours = [scale * (ED + share * (ES - ED)) * (radius / 25, 1) for share in shares]
        return measure_cine(contours, list(50 - 15 * shares), in_mm)

    first = cine(25, 10)
    assert first.mean == pytest.approx((104.75, 46.16, 55.94, -16.82, 30), abs=0.03)
    figures, note = biplane(first, cine(20, 15))
    assert figures[:3] == pytest.approx((83.80, 36.93, 55.94), abs=0.02) and not note
    assert "foreshortened" in biplane(first, cine(20, 15, scale=0.8))[1]
    in_px = cine(20, 15, scale=3, in_mm=False)
    for figures in (in_px.mean, biplane(first, in_px)[0]):
        assert figures[:3] == pytest.approx((np.nan, np.nan, 55.94), abs=0.02, nan_ok=True)
