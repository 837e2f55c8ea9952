"""Identities: the linker on drawn animals, and the scores against motmetrics."""

import numpy as np
import pytest

from taskzoo.datamodules.keypoints.animals.arena import SHAPE, arena_item
from taskzoo.datamodules.keypoints.animals.body import poses_of
from taskzoo.metrics.keypoints_tracks import TrackedFrame, count_identities
from taskzoo.tasks.keypoints.linking import Linking, pose_distances


def by_motmetrics(frames):
    motmetrics = pytest.importorskip("motmetrics")
    accumulator = motmetrics.MOTAccumulator(auto_id=True)
    for true_ids, ids, distances in frames:
        accumulator.update(true_ids, ids, distances)
    scores = motmetrics.metrics.create().compute(accumulator, metrics=["idf1", "num_switches"])
    return scores["idf1"].item(), scores["num_switches"].item()


def ours(frames):
    switches, right, animals = count_identities(frames)
    return 2 * right / animals, switches


@pytest.mark.parametrize("seed", range(8))
def test_random_tracks_score_as_in_motmetrics(seed):
    rng = np.random.default_rng(seed)
    frames = []
    for _ in range(25):
        true_ids, ids = (rng.permutation(count)[: rng.integers(count + 1)].tolist() for count in (4, 6))
        distances = rng.random((len(true_ids), len(ids)))
        frames.append(TrackedFrame(true_ids, ids, np.where(distances < 0.5, distances, np.nan)))
    assert ours(frames) == pytest.approx(by_motmetrics(frames))
    assert ours(frames)[1] > 0


def test_two_tracks_swapped_halfway():
    distances = np.array([[0, np.nan], [np.nan, 0]])
    assert ours([TrackedFrame("ab", [0, 1] if n < 5 else [1, 0], distances) for n in range(10)]) == (0.5, 2)


def linked_arena(clip, linking, step=1):
    """Link the drawn labels, shuffled, with noise, and with one animal in twenty unseen."""
    rng = np.random.default_rng(clip)
    linker = linking.start()
    for frame in range(0, 150, step):
        animals = arena_item(clip, frame).animals
        poses = poses_of([each.labels for each in animals], list(SHAPE))
        seen = rng.permutation(poses)[rng.random(len(poses)) > 0.05]
        seen = seen + rng.normal(0, 0.7, seen.shape)
        peaks = np.concatenate([np.nan_to_num(seen), ~np.isnan(seen[..., :1])], 2)
        distances = pose_distances(poses[:, None], seen[None])
        ids = linker.link(frame, peaks).tolist()
        yield TrackedFrame(
            [int(each.individual) for each in animals], ids, np.where(distances < 7, distances, np.nan)
        )


#: In each, animals cross within half a body, and one leaves and returns.
CLIPS = (3, 5, 7)


@pytest.mark.parametrize("clip", CLIPS)
def test_the_drawn_animals_cross_leave_and_return(clip):
    frames = [arena_item(clip, frame).animals for frame in range(150)]
    middles = [poses_of([each.labels for each in animals], ["body"])[:, 0] for animals in frames]
    assert min(np.linalg.norm(each[0] - each[1:], axis=1).min(initial=99) for each in middles) < 15
    changes = np.diff(list(map(len, frames)))
    assert (changes[changes.argmin() :] > 0).any() and changes.min() < 0


@pytest.mark.parametrize(("count", "step"), [(3, 1), (None, 1), (3, 3)])
@pytest.mark.parametrize("clip", CLIPS)
def test_identities_hold_on_them(clip, count, step):
    frames = list(linked_arena(clip, Linking(count, 29, 0.5), step))
    idf1, switches = ours(frames)
    assert switches == 0 and idf1 > 0.95
    assert {each for frame in frames for each in frame.ids} == {0, 1, 2}


def test_a_linker_that_forgets_scores_as_in_motmetrics():
    frames = list(linked_arena(CLIPS[0], Linking(None, 29, 0.5, gap=0)))
    assert ours(frames) == pytest.approx(by_motmetrics(frames))
    assert ours(frames)[1] > 5


def dots(*places):
    return np.array([[[x, y, 1]] for x, y in places], float).reshape(-1, 1, 3)


def test_single_points_keep_their_course_through_each_other():
    linker = Linking(None, 30, 0.5).start()
    for frame in range(20):
        assert linker.link(frame, dots((8 * frame, 0), (75 - 8 * frame, 0))).tolist() == [0, 1]


@pytest.mark.parametrize(
    ("count", "frame", "x", "wanted"), [(None, 6, 0, 0), (None, 7, 0, 2), (None, 2, 99, 2), (2, 900, 99, 0)]
)
def test_who_returns(count, frame, x, wanted):
    linker = Linking(count, 30, 0.5, gap=5).start()
    linker.link(0, dots((0, 0), (0, 500)))
    for each in range(1, frame):
        linker.link(each, dots((0, 500)))
    assert linker.link(frame, dots((0, 500), (x, 0))).tolist() == [1, wanted]


def test_ended_tracks_are_forgotten():
    linker = Linking(None, 30, 0.5, gap=2).start()
    for frame in range(100):
        linker.link(frame, dots((100 * frame, 0)))
    assert len(linker.tracks) <= 4
