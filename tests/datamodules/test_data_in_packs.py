"""DataModules take packs as they take folders, and keep a large listing in arrays and in the cache."""

import logging
import os
import pickle
import shutil

import pytest
import torch

from taskzoo.core.data import listing_cache
from taskzoo.core.data.item_arrays import LazyItems, in_arrays
from taskzoo.core.data.seen import Seen
from taskzoo.datamodules.diffusion import DiffusionData
from taskzoo.datamodules.flow import FlowData
from taskzoo.datamodules.gan import GANData
from taskzoo.datamodules.inversion import InversionData
from taskzoo.datamodules.sr import SuperResolutionData
from taskzoo.errors import UserError
from tests.flow_files import write_pair
from tests.keypoints_data import open_data, point, save_json
from tests.packs import (
    WRITERS,
    png,
    two_classes,
    write_lmdb,
    write_loose,
    write_parquet,
    write_shards,
    write_table,
    write_tar,
)

MODULES = {
    "diffusion": lambda **keys: DiffusionData(image_size=16, conditional=True, **keys),
    "sr": lambda **keys: SuperResolutionData(patch_size=4, **keys),
    "gan": lambda **keys: GANData(image_size=16, **keys),
    "inversion": lambda **keys: InversionData(image_size=16, **keys),
}


def prepared(data, held_out=()):
    listing_cache.list_for_training(data, held_out)
    return data


def names(data):
    return {split: [item.name for item in items] for split, items in data.items.items()}


def assert_same_batch(first, second):
    for ours, theirs in zip(
        *(each.training_batch(torch.device("cpu"), 12) for each in (first, second)), strict=True
    ):
        assert torch.equal(ours, theirs) if isinstance(ours, torch.Tensor) else ours == theirs


@pytest.mark.parametrize("task", MODULES)
def test_each_pack_gives_the_split_and_the_batches_of_the_folder(tmp_path, task):
    roots = [write(tmp_path / kind, two_classes()) for kind, write in WRITERS.items()]
    loose, *others = (prepared(MODULES[task](root=root)) for root in roots)
    for data in others:
        assert data.split_record() | {"root": None} == loose.split_record() | {"root": None}
        assert_same_batch(data, loose)


def test_hugging_faces_file_names_give_the_splits_and_a_leak_is_found(tmp_path):
    write_parquet(tmp_path / "data", two_classes(8))
    write_parquet(tmp_path / "data", {"cat/a.png": png(0), "dog/b.png": png(20)}, "validation")
    write_parquet(tmp_path / "data", {"cat/0.png": png(21), "dog/1.png": png(22)}, "test")
    data = prepared(MODULES["diffusion"](root=tmp_path))
    assert names(data)["val"] == ["data/validation/dog/b.png"] and data.already_trained == 1
    assert (len(data.items["train"]), len(data.items["test"])) == (8, 2)
    assert data.describe()["classes"] == ["cat", "dog"]


def test_a_shard_named_as_val_root_is_not_trained_on_and_cls_is_the_class(tmp_path):
    files = {f"{number}.png": png(number) for number in range(12)}
    write_shards(tmp_path, files, fields=lambda name: {"cls": int(name[:-4]) % 2 * 10 + 2})
    data = prepared(MODULES["diffusion"](root=tmp_path, val_root=tmp_path / "shard-001.tar"))
    assert (len(data.items["train"]), len(data.items["val"]), data.already_trained) == (10, 2, 0)
    assert data.describe()["classes"] == ["2", "12"]


def test_a_bad_member_is_named_with_its_shard(tmp_path):
    write_tar(tmp_path / "a.tar", two_classes(6) | {"cat/bad.png": png(9)[:200]})
    with pytest.raises(UserError, match=r"a\.tar/cat/bad\.png: the file is cut off"):
        prepared(MODULES["sr"](root=tmp_path))
    assert sum(map(len, prepared(MODULES["sr"](root=tmp_path, on_error="skip")).items.values())) == 6


def test_pairs_come_from_every_kind_of_pack(tmp_path):
    highs, lows = ({f"{number}.png": png(number, side) for number in range(12)} for side in (16, 8))
    loose = {"root": write_loose(tmp_path / "a", highs), "lr_root": write_loose(tmp_path / "b", lows)}
    two = {
        "root": write_lmdb(tmp_path / "c/set_HR.lmdb", highs),
        "lr_root": write_lmdb(tmp_path / "c/set_LR.lmdb", lows),
    }
    assert_same_batch(*(prepared(MODULES["sr"](**keys)) for keys in (loose, two)))
    rows = [{"hr": highs[name], "lr": lows[name]} for name in highs]
    marked = {name.replace(".", ".hr."): data for name, data in highs.items()}
    for keys in (
        {"root": tmp_path / "c"},
        {"root": write_table(tmp_path / "d.parquet", rows)},
        {
            "root": write_shards(
                tmp_path / "e", marked, fields=lambda name: {"lr.png": lows[name.replace(".hr", "")]}
            )
        },
        {"root": write_tar(tmp_path / "f.tar", highs), "lr_root": write_tar(tmp_path / "g.tar", lows)},
    ):
        items = [item for part in prepared(MODULES["sr"](**keys)).items.values() for item in part]
        found = {tuple(file.read_bytes() for file in item.files) for item in items}
        assert found == set(zip(highs.values(), lows.values(), strict=True))


def test_diffusions_conditions_and_captions_come_from_packs(tmp_path):
    targets, conditions = (
        {f"{number}.png": png(first + number) for number in range(12)} for first in (0, 50)
    )
    loose = {
        "root": write_loose(tmp_path / "a", targets),
        "condition_root": write_loose(tmp_path / "b", conditions),
    }
    packed = {
        "root": write_shards(tmp_path / "c", targets),
        "condition_root": write_lmdb(tmp_path / "d.lmdb", conditions),
    }
    assert_same_batch(
        *(prepared(DiffusionData(image_size=8, condition="image", **keys)) for keys in (loose, packed))
    )
    rows = [{"image": {"bytes": targets[name], "path": name}, "text": f"no. {name}"} for name in targets]
    both = [row | {"conditioning_image": data} for row, data in zip(rows, conditions.values(), strict=True)]
    data = prepared(
        DiffusionData(image_size=8, condition="image", root=write_table(tmp_path / "e.parquet", both))
    )
    found = {tuple(file.read_bytes() for file in item.files) for part in data.items.values() for item in part}
    assert found == set(zip(targets.values(), conditions.values(), strict=True))

    write_loose(loose["root"], {f"{name[:-4]}.txt": f"no. {name}".encode() for name in targets})
    shards = write_shards(tmp_path / "f", targets, fields=lambda name: {"txt": f"no. {name}"})
    roots = (loose["root"], shards, write_table(tmp_path / "g.parquet", rows))
    first, *others = (prepared(DiffusionData(image_size=8, condition="text", root=root)) for root in roots)
    assert first.items["train"][0].captions == (f"no. {first.items['train'][0].name}",)
    for data in others:
        assert_same_batch(data, first)


def test_flows_frames_and_truth_may_lie_in_different_shards(tmp_path):
    loose = tmp_path / "loose"
    for number in range(4):
        write_pair(
            loose, *(f"{number:05d}_{end}" for end in ("img1.png", "img2.png", "flow.flo")), seed=number
        )
    for number, file in enumerate(sorted(loose.iterdir())):
        write_tar(tmp_path / f"packed/{number}.tar", {file.name: file.read_bytes()})
    assert_same_batch(*(prepared(FlowData(root=tmp_path / name)) for name in ("loose", "packed")))


def test_a_label_file_finds_its_images_in_shards(tmp_path):
    files = {f"shots/{number}.png": png(number, 40) for number in range(3)}
    samples = []
    for root in (write_loose(tmp_path / "a", files), write_shards(tmp_path / "b", files, per_shard=2)):
        save_json(root / "labels.json", {name: {"labels": {"apex": point(10, 20)}} for name in files})
        data, items = open_data(root)
        samples.append({item.name: data.load(item, 0, train=True).image.tolist() for item in items})
    assert samples[0] == samples[1] and len(samples[0]) == 3


def test_items_in_arrays_are_the_same_items(tmp_path):
    items = prepared(MODULES["diffusion"](root=write_shards(tmp_path, two_classes()))).items["train"]
    kept = pickle.loads(pickle.dumps(in_arrays(items)))
    assert list(kept) == items and list(kept[3::4][1:]) == items[3::4][1:] and kept[-1] == items[-1]


@pytest.fixture
def listings(monkeypatch, tmp_path):
    """Makes small listings count as large, and collects each DataModule that lists for itself."""
    monkeypatch.setattr(listing_cache, "LEAST_ITEMS", 2)
    monkeypatch.setenv("TASKZOO_CACHE_DIR", str(tmp_path / "cache"))
    calls = []
    for kind in (DiffusionData, SuperResolutionData):
        monkeypatch.setattr(kind, "find", lambda data, find=kind.find: calls.append(data) or find(data))
    return calls


@pytest.mark.parametrize("kind", ["loose", "shards"])
def test_a_second_start_and_a_resumed_one_list_nothing(tmp_path, listings, caplog, kind):
    root = WRITERS[kind](tmp_path / kind, two_classes() | {"cat/small.png": png(50, 8)})
    first = prepared(MODULES["diffusion"](root=root))
    caplog.clear()
    second = prepared(MODULES["diffusion"](root=root, batch_size=3, seed=5))
    assert "are smaller than 16 x 16" in caplog.text
    resumed = MODULES["diffusion"](root=root)
    resumed.seen = Seen.in_record(first.split_record())
    prepared(resumed, first.held_out)
    assert listings == [first]
    plain = MODULES["diffusion"](root=root)
    plain.prepare_training()
    for data in (first, second, resumed):
        assert isinstance(data.items["train"], LazyItems)
        assert (data.split_record(), data.describe()) == (plain.split_record(), plain.describe())
        data.seed = plain.seed
        assert_same_batch(data, plain)
        assert [data.dataset("val")[row].place.tolist() for row in range(2)] == [[0, 2], [1, 2]]


def test_any_change_lists_again(tmp_path, listings, caplog):
    caplog.set_level(logging.INFO)
    highs, lows = ({f"in/{number}.png": png(number, side) for number in range(12)} for side in (16, 8))
    keys = {"root": write_loose(tmp_path / "a", highs), "lr_root": write_shards(tmp_path / "b", lows)}

    def lists(seen=None, **more):
        data = MODULES["sr"](**keys, **more)
        data.seen = seen or Seen()
        return prepared(data) in listings

    assert lists() and not lists()
    assert lists(split_seed=1) and lists(seen=Seen().after(trained=[(1,)]))
    write_loose(keys["root"], {"in/3.png": png(33)})
    assert lists() and not lists()
    write_shards(keys["lr_root"], lows | {"in/3.png": png(34, 8)})
    assert lists()
    for file in (tmp_path / "cache/listings").iterdir():
        file.write_bytes(file.read_bytes()[:100])
    assert lists()


@pytest.mark.skipif(not hasattr(os, "getuid"), reason="files have no owner's number")
def test_a_listing_that_another_user_owns_is_not_loaded(tmp_path, listings, monkeypatch):
    root = write_loose(tmp_path / "a", two_classes())
    first = prepared(MODULES["diffusion"](root=root))
    other = os.getuid() + 1
    shutil.copytree(tmp_path / "cache/listings", tmp_path / f"cache/listings-{other}")
    monkeypatch.setattr(os, "getuid", lambda: other)
    second = prepared(MODULES["diffusion"](root=root))
    assert listings == [first, second]
