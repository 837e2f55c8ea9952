"""A stored run goes on with the videos that it listed, in the colours that it read."""

import numpy as np
import pytest

from taskzoo.datamodules.flow import FlowData, photos
from tests.videos import save_video


@pytest.mark.parametrize(("rules", "names", "green"), [(3, {"a"}, 200), (4, {"a", "b"}, 178)])
def test_raw_streams_and_the_matrix_of_untagged_hd_follow_the_listing_rules(rules, names, green, tmp_path):
    frames = np.full((2, 16, 1280, 3), (40, 200, 90), np.uint8)  # they are saved as BT.601
    save_video(tmp_path / "a.mp4", frames)
    save_video(tmp_path / "b.h264", frames)
    data = FlowData(root=tmp_path, split="all", loss="unsupervised")
    data.listing_rules = rules
    data.prepare_scoring()
    items = data.items["val"]
    assert {item.files[0].stem for item in items} == names
    assert int(photos.read_frames(items[0], 3)[0][8, 8, 1]) == pytest.approx(green, abs=3)
