"""No score covers what was trained on: copies, renames, videos, split names and chains of fine-tuning."""

import hashlib
import json
import random
import shutil

import numpy as np
import pytest
from PIL import Image

from taskzoo.core.data.seen import Seen
from taskzoo.core.data.split_names import DOUBTFUL, SplitNames
from taskzoo.datamodules.diffusion import DiffusionData
from taskzoo.datamodules.flow import FlowData
from taskzoo.datamodules.inversion import InversionData
from taskzoo.datamodules.keypoints import KeypointData
from taskzoo.datamodules.sr import SuperResolutionData
from taskzoo.errors import UserError
from taskzoo.io.digests import file_digests
from tests.flow_files import write_pair, write_series

MODULES = {
    "sr": lambda **args: SuperResolutionData(patch_size=4, **args),
    "diffusion": lambda **args: DiffusionData(image_size=8, **args),
    "inversion": lambda **args: InversionData(image_size=8, **args),
    "keypoints": lambda **args: KeypointData(crop_size=64, **args),
}
every_module = pytest.mark.parametrize("build", MODULES.values(), ids=MODULES)


def save(file, number):
    """A picture whose first pixels spell its number, so that a test knows it without any digest."""
    pixels = np.random.default_rng(number).integers(0, 256, (16, 16), np.uint8)
    pixels[0, :2] = divmod(number, 256)
    file.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels).save(file)


def number_in(file):
    high, low = np.asarray(Image.open(file))[0, :2].tolist()
    return 256 * high + low


def label(root, file="labels.json", pattern="**/*.png"):
    point = {"labels": {"apex": {"type": "point", "x": "5", "y": "6"}}}
    names = [each.relative_to(root).as_posix() for each in sorted(root.glob(pattern))]
    (root / file).write_text(json.dumps(dict.fromkeys(names, point)))
    return root


def folder(root, pictures):
    for name, number in pictures.items():
        save(root / name, number)
    return label(root)


def word(number):
    return "".join("bcdfghjkmn"[int(digit)] for digit in str(number))


def photos(root, numbers):
    return folder(root, {f"{word(number)}.png": number for number in numbers})


def video(first, count, name="video1"):
    return {f"{name}/frame{index}.png": first + index for index in range(count)}


def trained(data, after=None):
    data.seen = Seen.in_record(after or {})
    data.prepare_training()
    return data


def record(data):
    return json.loads(json.dumps(data.split_record()))


def exported(data):
    return {"seen": record(data)["seen"]}


def numbers(data, split):
    return sorted(number_in(item.files[0]) for item in data.items[split])


def scored(data, weights):
    data.prepare_scoring(weights)
    return numbers(data, "val")


@every_module
def test_eval_leaves_out_and_counts_what_a_run_with_its_own_validation_folder_trained_on(build, tmp_path):
    run = trained(build(root=photos(tmp_path / "a", range(10)), val_root=photos(tmp_path / "b", [10, 11])))
    with pytest.raises(UserError, match="All 10 sample.*trained on.*data.split=all"):
        scored(build(root=tmp_path / "a"), record(run))
    assert len(scored(build(root=tmp_path / "a", split="all"), record(run))) == 10
    mixed = build(root=folder(tmp_path / "c", {"x.png": 3, "y.png": 10, "z.png": 20}))
    assert scored(mixed, record(run)) == [10, 20] and mixed.already_trained == 1


@every_module
def test_a_grown_copy_of_the_folder_is_known_by_its_contents(build, tmp_path):
    run = trained(build(root=photos(tmp_path / "a", range(10))))
    copy = folder(tmp_path / "b", {f"other_{word(number)}.png": number for number in range(11)})
    assert scored(build(root=copy), exported(run)) == [*numbers(run, "val"), 10]


@every_module
def test_validation_on_the_training_folder_must_be_asked_for(build, tmp_path):
    photos(tmp_path, range(4))
    with pytest.raises(UserError, match="All 4 sample.* of validation are trained on"):
        trained(build(root=tmp_path, val_root=tmp_path))
    assert len(trained(build(root=tmp_path, val_root=tmp_path, split="all")).items["val"]) == 4


@every_module
def test_identical_files_share_a_split(build, tmp_path):
    folder(tmp_path, {f"{word(number)}{copy}.png": number for number in range(5) for copy in ("", "_copy")})
    for seed in range(5):
        run = trained(build(root=tmp_path, split_seed=seed))
        assert len(run.items["val"]) == 2 and set(numbers(run, "val")).isdisjoint(numbers(run, "train"))


@every_module
def test_folds_deal_only_what_the_weights_have_not_trained_on(build, tmp_path):
    first = trained(build(root=photos(tmp_path, range(10))))
    with pytest.raises(UserError, match="data.folds=5 .* has 1 that the weights have not trained on"):
        trained(build(root=tmp_path, folds=5), record(first))
    photos(tmp_path, range(10, 14))
    folds = [trained(build(root=tmp_path, folds=5, fold=fold), record(first)) for fold in range(5)]
    assert sorted(sum((numbers(run, "val") for run in folds), [])) == [*numbers(first, "val"), 10, 11, 12, 13]


@every_module
def test_weights_of_a_fold_keep_it_and_are_not_scored_on_another(build, tmp_path):
    first = trained(build(root=photos(tmp_path, range(10)), folds=5, fold=2))
    again = trained(build(root=tmp_path, folds=5, fold=2), record(first))
    assert numbers(again, "val") == numbers(first, "val")
    with pytest.raises(UserError, match="All 2 sample"):
        scored(build(root=tmp_path, folds=5, fold=1), record(first))


@every_module
def test_frames_that_are_added_after_correction_are_learnt(build, tmp_path):
    first = trained(build(root=folder(tmp_path, video(0, 30))))
    second = trained(build(root=folder(tmp_path, video(100, 8, "video2"))), record(first))
    assert numbers(second, "val") == numbers(first, "val") == [27, 28, 29]
    assert numbers(second, "train") == [*range(26), *range(100, 108)]


@every_module
def test_folds_of_one_video_are_stretches_between_gaps(build, tmp_path):
    run = trained(build(root=folder(tmp_path, video(0, 20)), folds=4, fold=1))
    assert numbers(run, "val") == [5, 6, 7, 8, 9] and numbers(run, "train") == [0, 1, 2, 3, *range(11, 20)]


@every_module
def test_a_video_too_short_for_a_gap_is_refused(build, tmp_path):
    with pytest.raises(UserError, match="too short for a gap.*data.val_root"):
        trained(build(root=folder(tmp_path, video(0, 2))))


def test_a_split_that_is_only_inherited_ignores_the_seed(tmp_path):
    first = trained(InversionData(root=photos(tmp_path, range(10))))
    again = trained(InversionData(root=tmp_path, split_seed=5), exported(first))
    assert again.items == first.items
    assert (first.listing.ignores_seed, again.listing.ignores_seed) == (False, True)


def test_one_shared_title_frame_does_not_join_two_videos(tmp_path):
    titled = {f"video{each}/frame0.png": 999 for each in (1, 2)}
    run = trained(InversionData(root=folder(tmp_path, video(0, 6) | video(10, 6, "video2") | titled)))
    assert (len(run.items["train"]), len(run.items["val"]), run.already_trained) == (6, 5, 1)


@pytest.mark.parametrize("task", ["sr", "keypoints"])
def test_frames_that_were_picked_far_apart_are_split_by_time(task, shared, tmp_path):
    source = shared / "samples/mirror_mouse"
    root = source if task == "keypoints" else shutil.copytree(source / "labeled-data", tmp_path / "photos")
    run = trained(MODULES[task](root=root, val_fraction=0.2))
    train, val = ([int(item.files[0].stem[3:]) for item in run.items[split]] for split in ("train", "val"))
    assert max(train) + 1 < min(val) and len(val) >= 18 and len(train) >= 68


def test_a_later_stage_on_one_set_of_a_mix_validates_on_what_the_mix_held_out(tmp_path):
    for pair in range(20):
        names = (f"image_2/{pair:06}_10.png", f"image_2/{pair:06}_11.png", f"flow_occ/{pair:06}_10.png")
        write_pair(tmp_path / "KITTI", *names, seed=pair)
    for pair in range(60):
        write_pair(
            tmp_path / f"Other/{word(pair)}", "frame10.png", "frame11.png", "flow10.flo", seed=100 + pair
        )
    mixed = trained(FlowData(root=tmp_path, mix={"KITTI": 3, "Other": 1}))
    kitti = trained(FlowData(root=tmp_path / "KITTI"), exported(mixed))
    held_out = [item.files for item in mixed.items["val"] if item.name.startswith("KITTI")]
    assert len(held_out) == 2 and [item.files for item in kitti.items["val"]] == held_out


def test_a_scene_that_was_trained_on_is_not_scored_in_its_other_rendering(tmp_path):
    for scene, rendering in np.ndindex(4, 2):
        frames = (f"{('clean', 'final')[rendering]}/s{scene}/frame_000{number}.png" for number in (1, 2))
        write_pair(tmp_path, *frames, f"flow/s{scene}/frame_0001.flo", seed=2 * scene + rendering)
    run = trained(FlowData(root=tmp_path, sintel_pass="clean"))
    final = FlowData(root=tmp_path, sintel_pass="final")
    final.prepare_scoring(exported(run))
    assert [item.source for item in final.items["val"]] == run.held_out and final.already_trained == 3


def test_bands_of_the_same_minutes_are_split_by_time(tmp_path):
    for band, delay in enumerate((0, 0.25, 0.5)):
        write_series(tmp_path / f"band{band}", [30 * step + delay for step in range(12)])
    run = trained(FlowData(root=tmp_path))
    train, val = (
        [each.seconds for item in run.items[split] for each in item.frames] for split in ("train", "val")
    )
    assert len(run.items["val"]) == 3 and min(val) - max(train) > 25 * 60
    later = trained(FlowData(root=tmp_path), exported(run))
    assert later.items == run.items


def test_patches_of_other_places_are_held_out_whole(tmp_path):
    for patch in range(4):
        write_series(tmp_path / f"patch{patch}", (0, 30, 60), south=-60.0 + 30 * patch)
    assert len({item.files[0].parent for item in trained(FlowData(root=tmp_path)).items["val"]}) == 1


@pytest.mark.parametrize(
    ("path", "split"),
    [
        *((name, "val") for name in ("val2017", "Validation", "valset", "val_images", "cats/val")),
        *((name, "test") for name in ("testset", "testA", "TEST", "test-data", "testing/image_2", "Test100")),
        *((name, "train") for name in ("train2017", "trainB", "train/test_tube", "blood_test/train")),
        *((name, DOUBTFUL) for name in ("test_tube", "holdout", "held-out", "eval", "ILSVRC2012_img_val")),
        *((name, None) for name in ("contest", "valley", "bullet_train", "trainval2014", "train_test_split")),
    ],
)
def test_what_a_folders_name_says(path, split):
    assert SplitNames().of_folder(path) == split


@every_module
def test_folders_with_a_splits_name_are_not_trained_on(build, tmp_path):
    names = ("train2017/a", "train2017/b", "val2017/c", "testset/d", "testA/e")
    run = trained(build(root=folder(tmp_path, {f"{name}.png": number for number, name in enumerate(names)})))
    assert [numbers(run, split) for split in ("train", "val", "test")] == [[0, 1], [2], [3, 4]]


@every_module
def test_a_doubtful_name_stops_training_until_the_user_decides(build, tmp_path):
    folder(
        tmp_path,
        {f"{name}/{word(number)}.png": number for number, name in enumerate(["cups", "test_tubes"] * 3)},
    )
    with pytest.raises(UserError, match=r"test_tubes may be validation.*data.train_on=\['test_tubes'\]"):
        trained(build(root=tmp_path))
    assert sum(map(len, trained(build(root=tmp_path, train_on=["test_*"])).items.values())) == 6
    label(tmp_path / "test_tubes")
    assert numbers(trained(build(root=tmp_path, val_root=tmp_path / "test_tubes")), "val") == [1, 3, 5]


def test_classes_inside_such_folders_keep_their_names(tmp_path):
    names = ("train2017/cat/a", "train2017/dog/b", "val2017/dog/c")
    folder(tmp_path, {f"{name}.png": number for number, name in enumerate(names)})
    assert trained(DiffusionData(root=tmp_path, conditional=True)).describe()["classes"] == ["cat", "dog"]


@pytest.mark.parametrize("name", ["labels-test.json", "labels-val.json"])
def test_a_lone_file_of_test_labels_is_scored_but_not_trained_on(name, tmp_path):
    (photos(tmp_path, range(4)) / "labels.json").rename(tmp_path / name)
    with pytest.raises(UserError, match="named as validation or test data"):
        trained(KeypointData(root=tmp_path))
    assert scored(KeypointData(root=tmp_path), {}) == [0, 1, 2, 3]
    assert len(trained(KeypointData(root=tmp_path, labels_file=tmp_path / name)).items["train"]) == 3


@every_module
def test_a_stored_run_resumes_on_the_split_that_it_recorded(build, tmp_path):
    data = build(root=folder(tmp_path, video(0, 4, "val2017") | {"copy.png": 1}))
    data.listing_rules = 2
    data.prepare_training(["val2017/frame1.png"])
    assert numbers(data, "val") == [1] and numbers(data, "train") == [0, 1, 2, 3]


def test_the_record_holds_no_name_and_takes_11_bytes_a_file(tmp_path):
    seen = json.dumps(exported(trained(InversionData(root=folder(tmp_path, video(0, 100, "Jane_Doe"))))))
    assert "Jane" not in seen and len(seen) < 11 * 100 + 50


def test_a_file_is_read_for_its_digest_only_when_it_is_new_or_changed(tmp_path):
    files = sorted(photos(tmp_path, range(3)).glob("*.png"))
    read = []

    def hash_of(file):
        read.append(file)
        return hashlib.sha256(file.read_bytes()).hexdigest()

    before = file_digests(files, hash_of)
    save(files[1], 7)
    after = file_digests(files, hash_of)
    assert [before[file] == after[file] for file in files] == [True, False, True] and read[3:] == files[1:2]


def test_keypoints_know_a_trained_photo_that_was_saved_anew_as_drafts_are(tmp_path):
    run = trained(KeypointData(root=photos(tmp_path, range(10))))
    for file in tmp_path.glob("*.png"):
        Image.open(file).copy().save(file, compress_level=0, dpi=(300, 300))
    assert scored(KeypointData(root=tmp_path), exported(run)) == numbers(run, "val")


def random_folder(root, draw):
    """Some of twelve photos and three videos, under new names, with copies. Frame n of video v is 100 v + n."""
    pictures = {}
    for number in draw.choices(range(12), k=draw.randrange(2, 12)):
        pictures[f"{word(draw.randrange(10**6))}.png"] = number
    for copy, which in enumerate(draw.choices((1, 2, 3), k=draw.randrange(4))):
        pictures |= video(100 * which, 6 * which, f"video{draw.randrange(99)}{copy}")
    return folder(root, pictures)


@pytest.mark.parametrize("seed", range(40))
def test_no_chain_of_runs_scores_a_sample_that_it_has_trained_on(seed, tmp_path):
    draw = random.Random(seed)
    build = draw.choice(list(MODULES.values()))
    weights = {}
    learnt = set()
    checked = 0

    def check(data):
        chosen = set(numbers(data, "val"))
        assert chosen and chosen.isdisjoint(learnt)
        assert not {frame + step for frame in chosen if frame >= 100 for step in (-1, 1)} & learnt
        return 1

    for stage in range(5):
        keys = draw.choice([{}, {}, {"folds": 2, "fold": draw.randrange(2)}, {"val_fraction": 0.3}])
        if not keys and draw.random() < 0.3:
            keys = {"val_root": random_folder(tmp_path / f"val{stage}", draw)}
        root = random_folder(tmp_path / f"data{stage}", draw)
        try:
            run = trained(build(root=root, split_seed=draw.randrange(9), **keys), weights)
            learnt |= set(numbers(run, "train"))
            weights = draw.choice([record, exported])(run)
            checked += check(run)
            for place in (root, random_folder(tmp_path / f"other{stage}", draw)):
                scored(data := build(root=place, split=draw.choice(["auto", "val"])), weights)
                checked += check(data)
        except UserError as error:
            assert any(cause in str(error) for cause in ("trained on", "one source", "needs as many sources"))
    assert checked
