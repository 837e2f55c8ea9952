import multiprocessing
import time

import numpy as np
import pytest

from taskzoo.errors import DataError, UserError
from taskzoo.io import limits
from taskzoo.io.images import read_image
from taskzoo.io.text import read_json
from tests import image_forms as forms
from tests.memory import peak_growth


@pytest.fixture(autouse=True)
def default_limits():
    yield
    limits.set_limits()


def test_defaults_admit_a_satellite_disk_and_all_of_coco():
    limits.check_pixels("disk.tif", 22_000, 22_000)
    limits.check_label_bytes("instances_train2017.json", 470_000_000)
    with pytest.raises(DataError, match="limits.max_pixels"):
        limits.check_pixels("wraps.flo", np.int32(65536), np.int32(65536))


def test_each_limit_is_adjustable_and_names_its_key(tmp_path):
    image = forms.GOOD["jpeg"](forms.photo(10, 10)).save(tmp_path)
    labels = tmp_path / "labels.json"
    labels.write_text("[[1]]")
    cases = [("max_pixels", 100, read_image, image), ("max_label_bytes", 5, read_json, labels)]
    for key, needed, read, path in cases:
        limits.set_limits(**{key: needed})
        read(path)
        limits.set_limits(**{key: needed - 1})
        with pytest.raises(DataError, match=f"{path.name}.*limits.{key}={needed - 1}"):
            read(path)


@pytest.mark.parametrize("value", [0, -1, "many", True, float("nan")])
def test_a_senseless_limit_is_refused(value):
    with pytest.raises(UserError, match="limits.max_pixels"):
        limits.set_limits(max_pixels=value)


def test_limits_reach_spawned_workers():
    limits.set_limits(max_pixels=1e3)
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        assert pool.apply(limits.limit, ["max_pixels"]) == 1000


@pytest.mark.parametrize(
    ("read", "content", "cause"),
    [
        (read_image, forms.BAD["huge-png"][0](forms.photo()), "limits.max_pixels"),
        (read_json, b"[" * 100_000 + b"]" * 100_000, "nested deeper"),
        (read_json, b'{"a":' * 100_000 + b"1" + b"}" * 100_000, "nested deeper"),
    ],
    ids=["png", "arrays", "objects"],
)
def test_absurd_files_are_refused_before_they_cost_anything(read, content, cause, tmp_path):
    (tmp_path / "file").write_bytes(content)
    start = time.process_time()
    with peak_growth() as growth, pytest.raises(DataError, match=cause):
        read(tmp_path / "file")
    assert time.process_time() - start < 1
    assert growth.bytes < 100e6


def test_the_memory_gauge_sees_a_passing_allocation():
    with peak_growth() as growth:
        np.ones(150_000_000, np.uint8)
    assert growth.bytes > 100e6
