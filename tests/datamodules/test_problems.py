"""One cause is said once, however many files have it."""

import pytest

from taskzoo.core.data.problems import summarise
from taskzoo.core.data.samples import Samples
from taskzoo.core.items import Item
from taskzoo.datamodules.keypoints import KeypointData
from taskzoo.errors import DataError, UserError
from tests.keypoints_data import point, save_image, save_json


def test_a_common_cause_neither_floods_nor_hides_a_rare_one(tmp_path):
    frames = {f"my shots/{n}.png": {"labels": {"a": point(5, 5)}} for n in range(30)}
    frames["last.png"] = {"labels": {"a": point(5, 5) | {"type": "dot"}}}
    save_image(tmp_path / "last.png")
    save_json(tmp_path / "labels.json", frames)
    with pytest.raises(UserError, match="31 problem") as stop:
        KeypointData(root=tmp_path).prepare_training()
    _, missing, likewise, rare, _ = str(stop.value).splitlines()
    assert "0.png: there is no such image" in missing and "unknown label type" in rare
    assert likewise == "    Likewise 29 more: 1.png; 2.png; 3.png and 26 more."


def test_numbers_and_paths_do_not_part_a_cause():
    sizes = [f"/my data/a {n}.png is {n} x 60 px, but /b/{n}.png is not. Restore it." for n in range(9)]
    others = [f"/c.png: it is {word}." for word in ("empty", "damaged", "huge")]
    first, likewise, second, rest = summarise(sizes + others, most=2)
    assert (first.strip(), second.strip()) == (sizes[0], others[0])
    assert "8 more: a 1.png; a 2.png" in likewise and "and 2 more" in rest


def test_a_loader_leaves_a_repeated_cause_to_the_runs_list(tmp_path, caplog):
    def read(item, seed):
        raise DataError(f"{item.name}: the file is damaged.")

    items = [Item(f"{n}.png", str(n), ()) for n in range(8)]
    samples = Samples(items, read, skip_errors=True, skip_log=tmp_path / "skipped.txt")
    assert [samples[n] for n in range(8)] == [None] * 8
    assert caplog.text.count("damaged") == 3 and (tmp_path / "skipped.txt").read_text().count("damaged") == 8
