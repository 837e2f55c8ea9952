"""The forms that users' images and folders come in, through every task that reads them."""

import functools
import json
import re
import sys
import time
import tracemalloc

import numpy as np
import pytest
import torch

import taskzoo
from benchmarks import startup
from taskzoo.core.data.samples import collate
from taskzoo.engine.build import build_data
from taskzoo.errors import DataError, UserError
from taskzoo.io.images import probe_image, read_image
from tests import image_forms as forms
from tests.configs import settings_of
from tests.flow_files import write_flow
from tests.image_forms import BAD, BAD_HEADER, BAD_PIXELS, GOOD, Form, photo

ODD_NAMES = ["a b", "x[1]", "(a), b=c", "写真", "é'${x}"]
JUNK = [
    ".DS_Store",
    "._a.png",
    "__MACOSX/a.png",
    "Thumbs.db",
    ".ipynb_checkpoints/a-checkpoint.png",
    "notes.txt",
]

#: Reference cases in each task's published layout, and part of the name of a tensor in them.
PUBLISHED = {
    "swinir_light_x2": "conv_first.bias",
    "hrnet_unity": "bn1.bias",
    "stylegan2_64": "to_rgb1.bias",
    "raft_princeton": "convc1.bias",
    "diffusion_unet_ema": "out.2.bias",
}


def lay_out_images(root, images):
    for name, form in images.items():
        form.save((root / name).parent, name.rpartition("/")[2])


def lay_out_keypoints(root, images):
    lay_out_images(root, images)
    labels = {}
    for name, form in images.items():
        height, width = form.pixels.shape[:2]
        labels[name + form.suffix] = {"labels": {"apex": {"type": "point", "x": width / 3, "y": height / 4}}}
    (root / "labels.json").write_text(json.dumps(labels))


def lay_out_flow(root, images):
    for name, form in images.items():
        form.save(root / name, "frame10"), form.save(root / name, "frame11")
        write_flow(root / name / "flow10.flo", np.full((*form.pixels.shape[:2], 2), 0.5, np.float32))


LAYOUTS = dict.fromkeys(["sr", "inversion", "diffusion", "gan"], lay_out_images)
LAYOUTS |= {"keypoints": lay_out_keypoints, "flow": lay_out_flow}
GENERATIVE = ("diffusion", "gan")
every_task = pytest.mark.parametrize("task", LAYOUTS)
every_task_with_input = pytest.mark.parametrize("task", [task for task in LAYOUTS if task not in GENERATIVE])


def plain(height=24, width=40, seed=0):
    return GOOD["png-rgb-8"](photo(height, width, seed))


def spoilt(case, suffix=".png"):
    return Form(suffix, BAD[case][0](photo()), photo())


def tiny(task):
    return [f"task={task}", "preset=tiny"] + ["task.conditional=false"] * (task == "diffusion")


@functools.cache
def tiny_config(task):
    return settings_of(*tiny(task))


def open_data(task, root, images, **changes):
    """Write `images` as a data set for `task`, and return its DataModule and its usable items by name."""
    LAYOUTS[task](root, images)
    if task == "keypoints":
        changes.setdefault("exif_labels", "upright")
    data = build_data(tiny_config(task), root=str(root), **changes)
    return data, by_name(data.usable(data.find()["train"]), root)


def by_name(items, root):
    names = (item.files[0].relative_to(root).with_suffix("").as_posix() for item in items)
    return {name.removesuffix("/frame10"): item for name, item in zip(names, items, strict=True)}


def same(sample, twin):
    pairs = [pair for pair in zip(sample, twin, strict=True) if isinstance(pair[0], torch.Tensor)]
    assert pairs
    return all(a.shape == b.shape and torch.equal(a.nan_to_num(), b.nan_to_num()) for a, b in pairs)


def snapshot(root):
    return {file: file.read_bytes() for file in root.rglob("*") if file.is_file()}


@pytest.fixture(scope="module")
def every_form():
    return {name: make(photo(23, 41)) for name, make in GOOD.items()}


@pytest.fixture(scope="module")
def weights(cli, tmp_path_factory):
    @functools.cache
    def trained(task):
        folder = tmp_path_factory.mktemp(task)
        cli.run("train", f"task={task}", "preset=tiny", "trainer.max_steps=1", f"run_dir={folder}")
        return folder / "checkpoints" / "last.ckpt"

    return trained


@every_task
def test_every_image_form_gives_the_samples_of_its_clean_twin(task, every_form, tmp_path):
    data, items = open_data(task, tmp_path / "forms", every_form)
    clean, twins = open_data(
        task, tmp_path / "twins", {name: form.twin() for name, form in every_form.items()}
    )
    assert not data.problems and items.keys() == every_form.keys()
    for train in (False, True):
        samples = {name: data.load(item, 5, train) for name, item in items.items()}
        assert [name for name in items if not same(samples[name], clean.load(twins[name], 5, train))] == []
        assert not same(samples["png-rgb-8"], samples["png-grey-8"])
    collate(list(samples.values()))  # grey, colour and every depth share a training batch
    if task not in GENERATIVE:
        inputs, twins = (by_name(each.predict_items([each.root], None), each.root) for each in (data, clean))
        assert inputs.keys() == every_form.keys()
        assert [
            n for n in inputs if not same(data.load_input(inputs[n], 5), clean.load_input(twins[n], 5))
        ] == []


@pytest.mark.parametrize("task", [task for task in LAYOUTS if task != "flow"])
def test_dim_counts_give_the_sample_of_a_photo_that_fills_its_range(task, tmp_path):
    levels = plain().pixels[..., :1].copy()
    levels[0, :4], levels[-1, :4] = 0, 255
    counts = {"photo": levels, "deep": levels * np.uint16(9) + 100, "float": levels * np.float32(7.3) - 50}
    images = {name: Form(".tif", forms.tiff(each), levels) for name, each in counts.items()}
    data, items = open_data(task, tmp_path, images)
    samples = {name: data.load(item, 5, train=False) for name, item in items.items()}
    seen = {name: each.high if task == "sr" else each.image for name, each in samples.items()}
    assert all(torch.allclose(seen[name], seen["photo"], atol=1e-4) for name in counts)


@every_task
def test_depth_does_not_change_the_scale(task, tmp_path):
    pixels = plain().pixels
    wide, real = pixels * np.uint16(257), pixels / np.float32(255)
    images = {
        "8": plain(),
        "16": Form(".png", forms.png(wide), wide),
        "32": Form(".tif", forms.tiff(real), real),
    }
    data, items = open_data(task, tmp_path, images)
    first, *others = (data.load(item, 5, False) for item in items.values())
    for other in others:
        for a, b in zip(first, other, strict=True):
            if isinstance(a, torch.Tensor):
                torch.testing.assert_close(a, b, atol=1 / 255, rtol=0, equal_nan=True)


@pytest.mark.parametrize("orientation", range(2, 9))
def test_keypoints_labelled_on_the_stored_image_stay_on_their_pixel(orientation, tmp_path):
    stored = np.zeros((24, 42, 3), np.uint8)
    stored[6, 14] = 255  # where the label is
    form = Form(".png", forms.saved(forms.pil(stored), "PNG", exif=forms.exif(orientation)), stored)
    data, items = open_data("keypoints", tmp_path, {"a": form}, exif_labels="auto")
    sample = data.load(items["a"], 0, False)
    brightest, hottest = (
        np.unravel_index(int(each[0].argmax()), each[0].shape) for each in (sample.image, sample.targets_half)
    )
    assert np.abs(np.array(brightest) - 2 * np.array(hottest) - 0.5).max() <= 1.5


@every_task
def test_every_bad_image_is_named_with_its_cause(task, tmp_path):
    images = {"good": plain()} | {case: spoilt(case) for case in BAD}
    in_range = {} if task == "flow" else {"normalise": "range"}  # or floats in counts would be good
    data, items = open_data(task, tmp_path, images, **in_range)
    assert items.keys() == {"good", *BAD_PIXELS}
    for case, (_, message) in BAD_HEADER.items():
        assert any(re.search(f"/{case}(/frame10)?.png: .*{message}", problem) for problem in data.problems), (
            case
        )
    for case, (_, message) in BAD_PIXELS.items():
        for read in (lambda item: list(data.survey(item)), lambda item: data.load(item, 0, True)):
            with pytest.raises(DataError, match=f"/{case}(/frame10)?.png: .*{message}"):
                read(items[case])


@every_task
def test_a_messy_folder_equals_a_tidy_one_and_is_left_untouched(task, tmp_path, monkeypatch):
    names = [f"{name}/deep/{name}" for name in ODD_NAMES] + ["linked/a"]
    images = {name: plain(seed=seed) for seed, name in enumerate(names)}
    clean, twins = open_data(task, tmp_path / "tidy", images)
    root = tmp_path / "home" / "messy [1], x=y"
    LAYOUTS[task](root, images)
    (root / "linked").rename(tmp_path / "elsewhere")
    (root / "linked").symlink_to(tmp_path / "elsewhere")
    for folder in (root, root / "a b" / "deep", root / "linked"):
        (folder / "loop").symlink_to(root)
        for name in JUNK:
            (folder / name).parent.mkdir(exist_ok=True)
            (folder / name).write_bytes(b"\0\5\x16\7 junk")
    before = snapshot(root)
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    data = build_data(tiny_config(task), root=f"~/{root.name}/", split="all")
    data.prepare_scoring()
    items = by_name(data.items["val"], root)
    assert list(items) == list(twins) and items.keys() == images.keys()
    assert all(same(data.load(items[name], 1, True), clean.load(twins[name], 1, True)) for name in names)
    assert snapshot(root) == before


@every_task
def test_tiny_and_odd_images_train_on_more_devices_than_held_out_samples(task, cli, tmp_path):
    root = tmp_path / "写真 [1], a=b"
    sizes = [(1, 1), (1, 7), (3, 2), (37, 53)]
    LAYOUTS[task](root, {f"{height}by{width}": plain(height, width) for height, width in sizes})
    arguments = (*tiny(task), f"data.root={root}/", "trainer.max_steps=2")
    done = cli.run("train", *arguments, f"run_dir={tmp_path / 'run'}", ranks=2)
    assert done.result["samples"] == 1 and done.result["step"] == 2
    scored = cli.run("eval", f"weights={done.run_dir / 'checkpoints' / 'last.ckpt'}", "data.split=all").result
    assert scored["samples"] == len(sizes)
    assert all(value is not None for value in scored["metrics"].values()), scored


@pytest.mark.parametrize(("extra", "fits"), [(0, True), (1, True), (2, False), (-1, False)])
def test_high_resolution_that_is_not_exactly_the_scale(extra, fits, tmp_path):
    high = photo(26, 42)
    images = {"HR/a": GOOD["png-rgb-8"](high[: 24 + extra, : 40 + extra]), "LR/a": plain(12, 20)}
    data, items = open_data("sr", tmp_path, images, scale=2)
    if fits:
        expected = torch.from_numpy(forms.eight(high[:24, :40])).permute(2, 0, 1) / 255
        assert torch.equal(data.load(items["HR/a"], 0, False).high, expected)
    else:
        with pytest.raises(UserError, match=r"LR/a.png is 20 x 12, but .*HR/a.png"):
            data.settle_problems()


def test_super_resolution_returns_the_depth_channels_and_alpha_it_was_given(
    every_form, weights, cli, tmp_path
):
    lay_out_images(tmp_path / "in", every_form)
    cli.run("predict", f"weights={weights('sr')}", f"input={tmp_path / 'in'}", f"output={tmp_path / 'out'}")
    for name, form in every_form.items():
        (file,) = (tmp_path / "out").glob(f"{name}.*")
        result = read_image(file)
        assert file.suffix == (form.suffix if form.suffix.startswith(".tif") else ".png"), name
        assert result.pixels.shape == (46, 82, form.pixels.shape[2]), name
        assert result.pixels.dtype == form.pixels.dtype and (result.alpha is None) == (form.alpha is None), (
            name
        )
        if form.alpha is not None:
            assert result.alpha.mean() == pytest.approx(form.alpha.mean(), rel=0.02), name


@every_task_with_input
def test_predict_neither_overwrites_nor_rereads(task, weights, cli, tmp_path):
    root = tmp_path / "in put [1]"
    for form in (plain(), GOOD["jpeg"](photo(seed=1)), GOOD["bmp-rgb"](photo(seed=2))):
        form.save(root, "a"), form.save(root / "sub", "a")
    for stem in "ab":
        plain(1, 1).save(root / "dot", stem)
    inputs, output = snapshot(root), root / "out"
    arguments = ("predict", f"weights={weights(task)}", f"input={root}")
    expected = 5 if task == "flow" else 8
    assert f"Wrote {expected} result" in cli.run(*arguments, f"output={output}").output
    first = snapshot(output)
    pictures = [file for file in first if file.suffix in (".png", ".jpg")]
    assert pictures and len(pictures) % expected == 0  # the same number for each result
    assert "overwrite=true" in cli.fails(*arguments, f"output={output}")
    assert snapshot(output) == first
    cli.run(*arguments, f"output={output}", "overwrite=true")
    assert snapshot(output).keys() == first.keys()
    assert "input folder" in cli.fails(*arguments, f"output={root}", "overwrite=true")
    assert {file: file.read_bytes() for file in inputs} == inputs


def rewritten(contents, change):
    """Apply `change` to the key and tensor of every entry of each state dict inside `contents`."""
    if not isinstance(contents, dict):
        return contents
    if all(isinstance(value, torch.Tensor) for value in contents.values()):
        return dict(change(key, value) for key, value in contents.items())
    return {key: rewritten(value, change) for key, value in contents.items()}


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=[pytest.mark.slow] * name.startswith(("hrnet", "stylegan")))
        for name in PUBLISHED
    ],
)
def test_published_weights_load_alike_in_every_form_and_never_in_part(name, reference, tmp_path):
    case, file = reference(name), tmp_path / "published.pt"
    if name.startswith("diffusion"):
        (tmp_path / "config.json").write_text(json.dumps(case.config))

    def load(contents):
        torch.save(contents, file)
        return taskzoo.load_model(file).state_dict()

    def cast(dtype):
        return lambda key, value: (key, value.to(dtype) if value.is_floating_point() else value)

    half = rewritten(case.checkpoint(), cast(torch.float16))
    clean = rewritten(half, cast(torch.float32))
    expected = load(clean)
    for prefix in ("module.", "model._orig_mod."):
        loaded = load(rewritten(half, lambda key, value, prefix=prefix: (prefix + key, value)))
        torch.testing.assert_close(loaded, expected, rtol=0, atol=0)
    with pytest.raises(UserError, match=rf"(?s)published\.pt.*(renamed|{PUBLISHED[name]})"):
        load(rewritten(clean, lambda key, value: (key.replace(PUBLISHED[name], "renamed"), value)))


def test_bad_files_are_named_before_step_one_and_can_be_skipped_on_two_processes(cli, tmp_path):
    images = {str(seed): plain(seed=seed) for seed in range(48)}
    lay_out_images(
        tmp_path / "data", images | {"half": spoilt("halved-jpeg", ".jpg"), "none": spoilt("empty")}
    )
    arguments = ("train", "task=sr", "preset=tiny", f"data.root={tmp_path / 'data'}", "trainer.max_steps=12")
    message = cli.fails(*arguments, f"run_dir={tmp_path / 'stop'}")
    assert "half.jpg: the file is cut off" in message and "none.png: the file is empty" in message
    assert not (tmp_path / "stop").exists()
    spoilt("png-altered").save(tmp_path / "data", "late")
    done = cli.run(*arguments, "data.on_error=skip", f"run_dir={tmp_path / 'skip'}", ranks=2)
    assert (done.result["status"], done.result["step"], done.result["skipped"]) == ("finished", 12, 3)
    assert "half.jpg" in done.output and "none.png" in done.output
    assert "late.png" in (done.run_dir / "skipped.txt").read_text()


@pytest.mark.slow
def test_the_listing_grows_no_faster_than_the_number_of_images(tmp_path):
    """Measured alone, since in a whole command PyTorch's libraries hide it."""
    # pathlib interns names, and that table's one resize (8 MB) would land in either measurement.
    _interned = [sys.intern(f"{index:06d}.png") for index in range(100_000)]
    costs = []
    for count in (10_000, 100_000):
        startup.write_folder(tmp_path / str(count), "sr", count)
        data = build_data(tiny_config("sr"), root=str(tmp_path / str(count)))
        tracemalloc.start()
        start = time.process_time()
        data.prepare_training()
        costs.append((time.process_time() - start, tracemalloc.get_traced_memory()[1]))
        tracemalloc.stop()
    print(costs)
    seconds, memory = np.divide(costs[1], costs[0])
    assert seconds < 15 and memory < 11


@pytest.mark.slow
@pytest.mark.parametrize("scale", [2, 4])
def test_enlarging_a_4096_pixel_square_stays_under_3_gb(scale, cli, tmp_path):
    """A narrow network keeps this to minutes. What grows with the image is the same for any."""
    arguments = ("task=sr", "preset=tiny", f"task.scale={scale}", "model.depths=[1]", "trainer.max_steps=1")
    cli.run("train", *arguments, f"run_dir={tmp_path / 'run'}")
    (tmp_path / "big.png").write_bytes(forms.opencv(".png", np.tile(plain(256, 256).pixels, (16, 16, 1))))
    places = {"weights": "run/checkpoints/last.ckpt", "input": "big.png", "output": "out"}
    cost = startup.run_command("predict", *(f"{key}={tmp_path / path}" for key, path in places.items()))
    print(cost)
    assert probe_image(tmp_path / "out" / "big.png")[:2] == (4096 * scale, 4096 * scale)
    assert cost.peak_bytes < 3e9
