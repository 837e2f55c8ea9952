"""The prediction pipeline: its batches, its threads, its keys, and what it takes and gives in Python."""

import io
import json
import tempfile
import threading
from typing import Any, NamedTuple

import cv2
import numpy as np
import pytest
import torch
from PIL import Image
from torch.nn.modules.module import register_module_forward_pre_hook

import taskzoo
from taskzoo.commands.evaluate import evaluate
from taskzoo.commands.predict import predict
from taskzoo.core import pipeline
from taskzoo.core.data.samplers import PaddedSampler
from taskzoo.core.data.samples import collate_by_shape
from taskzoo.core.data.workers import thread_pool
from taskzoo.core.outputs import OutputFolder, Writer
from taskzoo.datamodules.flow.formats import read_flow
from taskzoo.datamodules.keypoints import geometry
from taskzoo.datamodules.keypoints.views import fitted_input, network_input
from taskzoo.engine.config.request import Request
from taskzoo.engine.configure import configure
from taskzoo.engine.run.journal import FOLDER
from taskzoo.errors import UserError
from taskzoo.io.images import read_pixels, write_pixels
from taskzoo.io.video import probe_video
from taskzoo.models.hrnet import HRNet
from taskzoo.models.raft import RAFT
from taskzoo.models.swinir import SwinIR
from taskzoo.tasks.sr import SuperResolution
from tests.engine.test_predict_journal import WEIGHTS, visible
from tests.videos import moving_frames, save_video

pytestmark = pytest.mark.filterwarnings("ignore:You have overridden")

TWO_SIZES = [(32, 40), (40, 32)] * 8


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def calls():
    """The batch size of each call of a network."""
    sizes = []

    def count(module, inputs):
        if isinstance(module, SwinIR | HRNet | RAFT):
            sizes.append(len(inputs[0]))

    with register_module_forward_pre_hook(count):
        yield sizes


def noise(size, seed=0):
    return np.random.default_rng(seed).integers(0, 256, (*size, 3), np.uint8)


def write_images(sizes):
    for number, size in enumerate(sizes):
        write_pixels(f"in/{number:02d}.png", noise(size, number))


def weights(task):
    extra = [f"task.generator={WEIGHTS / 'generator.pt'}"] * (task == "inversion")
    return [f"weights={WEIGHTS / task}.ckpt", *extra]


def run(task, *keys):
    usual = (*weights(task), "input=in", "output=out", "trainer.accelerator=cpu")
    predict(configure(Request.of("predict", [*usual, *keys])))


def load(task, *keys):
    return taskzoo.load_task(WEIGHTS / f"{task}.ckpt", overrides=[*weights(task)[1:], *keys])


SR_CASES = [(TWO_SIZES, [], [4] * 4), ([(52, 52)], ["task.tile=16", "task.tile_overlap=4"], [8, 8])]


@pytest.mark.parametrize(("sizes", "keys", "batches"), SR_CASES)
def test_predict_runs_shapes_and_tiles_in_batches(sizes, keys, batches, calls, tmp_path):
    write_images(sizes)
    run("sr", *keys, "data.val_batch_size=8")
    assert calls == batches
    run("sr", *keys, "data.val_batch_size=1", "output=single")
    assert calls[len(batches) :] == [1] * 16
    for name in visible(tmp_path / "single"):
        batched, single = (read_pixels(tmp_path / each / name).astype(int) for each in ("out", "single"))
        assert abs(batched - single).max() <= 1


@pytest.mark.parametrize(("sizes", "keys", "batches"), SR_CASES)
def test_eval_does_too(sizes, keys, batches, calls, tmp_path):
    write_images([(2 * height, 2 * width) for height, width in sizes])
    scores = []
    for size in (8, 1):
        usual = ["data.root=in", "data.split=all", "trainer.accelerator=cpu", f"run_dir=eval_{size}"]
        evaluate(
            configure(Request.of("eval", [*weights("sr"), *usual, *keys, f"data.val_batch_size={size}"]))
        )
        scores.append(json.loads((tmp_path / f"eval_{size}/result.json").read_text())["metrics"])
    assert calls == batches + [1] * 16
    assert scores[0] == pytest.approx(scores[1], rel=1e-4)


@pytest.mark.parametrize(
    ("task", "side", "keys"),
    [("keypoints", 416, ["task.tile=128"]), ("flow", 104, ["task.tile=32", "task.tile_overlap=8"])],
)
def test_the_other_tasks_batch_their_tiles(task, side, keys, calls):
    images = [noise((side, side), seed) for seed in range(2 if task == "flow" else 1)]
    answers = [
        taskzoo.predict(load(task, *keys, f"data.val_batch_size={size}"), images)[0] for size in (8, 1)
    ]
    assert calls == [8, 8] + [1] * 16
    batched, single = (each if task == "flow" else each.heatmaps for each in answers)
    torch.testing.assert_close(batched, single, atol=1e-3, rtol=1e-3)


def test_leaving_items_out_keeps_the_others_steps_and_every_rank_has_as_many():
    def steps(rank, left_out=()):
        draws = list(PaddedSampler(9, int, rank, 2, 2, {2: range(0, 6, 2)}, left_out))
        pairs = zip(draws[::2], draws[1::2], strict=True)
        return [[(draw.item, draw.frame) for draw in pair if draw.valid] for pair in pairs]

    stills = [[(4, None), (6, None)], [(8, None)]]
    assert steps(0) == [[(0, None)], [(2, 0), (2, 2)], [(2, 4)], *stills]
    assert steps(1) == [[(1, None), (3, None)], [(5, None), (7, None)], [], [], []]
    assert steps(0, {0, 2}) == stills


class Sample(NamedTuple):
    name: Any
    mask: Any = None


def test_none_stays_none_and_apart_from_values():
    plain, masked = collate_by_shape([Sample("a"), Sample("b", torch.ones(2)), None, Sample("c")])
    assert plain == (["a", "c"], None) and masked.mask.shape == (1, 2)


class Waiting(Writer):
    is_thread_safe = True

    def __init__(self, folder):
        super().__init__(folder)
        self.may_go_on = threading.Event()
        self.threads = set()

    def add(self, batch, prediction):
        self.threads.add(threading.current_thread())
        assert batch.name != ["slow"] or self.may_go_on.wait(20)
        self.folder.path(f"{batch.name[0]}.txt").touch()


def test_steps_are_written_side_by_side_and_each_learns_its_own_files(tmp_path):
    writer = Waiting(OutputFolder(tmp_path))
    done = []

    def note(written):
        done.append((*written.names, *written.files))
        writer.may_go_on.set()

    with pipeline.WriteQueue(writer, {}, note, threads=2) as queue:
        for name in ("slow", "quick"):
            queue.put([Sample([name])], [None])
        queue.wait()
    assert done == [("quick", "quick.txt"), ("slow", "slow.txt")]


@pytest.mark.parametrize(("steps", "nbytes"), [(3, 0), (1, 101)])
def test_the_network_waits_for_a_full_queue(steps, nbytes, tmp_path, monkeypatch):
    monkeypatch.setattr(pipeline, "MAX_QUEUED_BYTES", 100)
    writer = Waiting(OutputFolder(tmp_path))
    with pipeline.WriteQueue(writer, {}, lambda written: None) as queue:
        threading.Timer(0.2, writer.may_go_on.set).start()
        for name in ("slow", "b", "c")[:steps]:
            queue.put([Sample([name])], [torch.zeros(nbytes, dtype=torch.uint8)])
        assert (tmp_path / "slow.txt").exists()


def test_a_writer_that_is_not_thread_safe_stays_in_the_callers_thread(tmp_path):
    writer = Waiting(OutputFolder(tmp_path))
    writer.is_thread_safe = Writer.is_thread_safe
    with pipeline.WriteQueue(writer, {}, lambda written: None, threads=2) as queue:
        queue.put([Sample(["a"])], [None])
    assert writer.threads == {threading.current_thread()}


def test_helper_threads_take_one_core_and_leave_other_threads_theirs():
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    try:
        with thread_pool(1) as pool:
            assert pool.submit(torch.get_num_threads).result() == 1
        counts = [torch.get_num_threads()]
        later = threading.Thread(target=lambda: counts.append(torch.get_num_threads()))
        later.start()
        later.join()
        assert counts == [2, 2]
    finally:
        torch.set_num_threads(before)


def test_a_video_that_is_stopped_midway_leaves_no_file_and_resumes_to_the_same(tmp_path, monkeypatch, calls):
    save_video(tmp_path / "clip.mp4", moving_frames(7))
    write_images([(16, 16)])
    keys = ("input=[in/00.png,clip.mp4]", "data.val_batch_size=3")
    run("sr", *keys, "output=whole")
    assert calls == [1, 3, 3, 1]
    infer = SuperResolution.infer
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(SuperResolution, "infer", lambda *both: 1 / 0 if len(calls) == 6 else infer(*both))
        run("sr", *keys)
    assert [file.name for file in (tmp_path / "out").glob("*.[mp]*")] == ["00.png"]
    run("sr", *keys, "resume=auto")
    assert calls[6:] == [3, 3, 1] and visible(tmp_path / "out") == visible(tmp_path / "whole")


def test_loader_workers_give_the_same_video_and_deep_tiles(tmp_path):
    save_video(tmp_path / "clip.mp4", moving_frames(7))
    deep = noise((40, 40)).astype(np.uint16) * 257
    write_pixels("deep.png", deep, alpha=deep[..., 0] | 1)
    keys = ("input=[deep.png,clip.mp4]", "data.val_batch_size=2", "task.tile=24", "task.tile_overlap=4")
    run("sr", *keys, "data.num_workers=2")
    run("sr", *keys, "data.num_workers=0", "output=serial")
    assert visible(tmp_path / "out") == visible(tmp_path / "serial")
    assert read_pixels("out/deep.png").dtype == np.uint16 and probe_video("out/clip.mp4").frames == 7


def test_part_of_a_video_at_a_chosen_quality(tmp_path):
    import av

    clip = save_video(tmp_path / "clip.mov", moving_frames(20), sound="aac")
    for quality in (10, 95):
        run(
            "sr",
            f"input={clip}",
            "frames=[5,11]",
            "frame_step=2",
            f"video_quality={quality}",
            f"output=q{quality}",
        )
    rough, fine = (tmp_path / f"q{quality}/clip.mp4" for quality in (10, 95))
    assert rough.stat().st_size < fine.stat().st_size
    assert probe_video(fine).seconds == pytest.approx([0, 0.2, 0.4, 0.6])
    with av.open(str(fine)) as container:
        times = [frame.time for frame in container.decode(audio=0)]
    assert 0 <= times[0] < 0.15 and 0.65 < times[-1] < 0.95


def test_flow_pairs_the_chosen_frames(tmp_path):
    frames = moving_frames(8)
    clip = save_video(tmp_path / "clip.mkv", frames, "ffv1", "bgr0")
    run("flow", f"input={clip}", "frames=[1,99]", "frame_step=3", "overlay=false")
    assert sorted(visible(tmp_path / "out")) == ["clip/000001.flo", "clip/000004.flo"]
    task = load("flow")
    (wanted,) = taskzoo.predict(task, frames[4], frames[7])
    np.testing.assert_allclose(
        read_flow(tmp_path / "out/clip/000004.flo"), wanted[0].permute(1, 2, 0), atol=1e-4
    )
    found = taskzoo.predict(task, clip, frames=(1, 99), frame_step=3)
    assert (found.names[1], list(found.frames[1]), found.units["flow"]) == ("clip/000004", [4, 7], "px")
    assert found.seconds[1] == pytest.approx([0.4, 0.7])


@pytest.mark.parametrize(
    ("task", "output_format", "file"),
    [
        ("sr", "jpg", "00.jpg"),
        ("keypoints", "webp", "00_overlay.webp"),
        ("flow", "tiff", "00_flow.tiff"),
        ("inversion", "webp", "00.webp"),
        ("diffusion", "tiff", "00001.tiff"),
    ],
)
def test_images_are_written_in_the_chosen_format(task, output_format, file, tmp_path):
    write_images([(32, 32)] * 2)
    run(task, f"output_format={output_format}", *["input=null", "count=2"] * (task == "diffusion"))
    with Image.open(tmp_path / "out" / file) as image:
        assert image.format.lower() == output_format.replace("jpg", "jpeg")
    assert not list((tmp_path / "out").glob("*.png"))


@pytest.mark.parametrize(
    ("task", "keys", "words"),
    [
        ("sr", "overlay=false", "overlay=.* has no effect"),
        ("sr", "frame_step=2", "No input is a video"),
        ("keypoints", "input=clip.mp4 overlay=false video_quality=50", "No video is written"),
        ("sr", "input=clip.mp4 output_format=png", "No image is written"),
        ("sr", "input=clip.mp4 frames=[3,9]", "it has 3 frames"),
        ("sr", "frames=[9,3]", "the first and the last frame"),
        ("sr", "output_format=jpg", "cannot hold its uint16 pixels"),
    ],
)
def test_a_key_that_cannot_act_is_refused_before_anything_is_written(task, keys, words, tmp_path):
    write_pixels("in/deep.png", noise((16, 16)).astype(np.uint16))
    save_video(tmp_path / "clip.mp4", moving_frames(3))
    with pytest.raises(UserError, match=words):
        run(task, *keys.split())
    assert not (tmp_path / "out").exists()


def test_the_keys_decide_results_and_at_their_defaults_are_not_in_the_journal(tmp_path):
    write_images([(16, 16)])
    run("sr")
    (journal,) = (tmp_path / "out" / FOLDER).iterdir()
    settings = json.loads(journal.read_text().splitlines()[0])["settings"]
    assert {key for key in settings if "." not in key} == {"weights", "seed", "precision"}
    with pytest.raises(UserError, match="another output_format"):
        run("sr", "output_format=jpg", "resume=auto")


@pytest.mark.parametrize("name", ["sr", "keypoints", "flow", "inversion", "diffusion"])
def test_lists_stacks_and_bytes_give_the_answers_of_files_without_any(name, monkeypatch):
    write_images([(32, 32)] * 3)
    keys = ["task.strength=0.5"] * (name == "diffusion")
    wanted = taskzoo.predict(load(name, *keys, "data.val_batch_size=1"), "in")
    task = load(name, *keys, "data.val_batch_size=8")
    monkeypatch.setattr(tempfile, "mkdtemp", None)
    stack = np.stack([noise((32, 32), seed) for seed in range(3)])
    Image.fromarray(stack[0]).save(encoded := io.BytesIO(), "PNG")
    mixed = [encoded.getvalue(), [Image.fromarray(stack[1]), stack[2]]]
    for inputs in (stack, torch.from_numpy(stack).permute(0, 3, 1, 2) / 255, mixed):
        if name == "sr" and torch.is_tensor(inputs):
            continue  # floats are answered with floats
        found = taskzoo.predict(task, inputs)
        assert found.names == [f"{number:05d}" for number in range(len(wanted))]
        for ours, theirs in zip(found, wanted, strict=True):
            if name == "keypoints":
                ours, theirs = ours.heatmaps, theirs.heatmaps
            elif name != "flow":
                ours, theirs = ours.image, theirs.image
            torch.testing.assert_close(ours, theirs, atol=1 if name == "sr" else 1e-3, rtol=0)


def test_results_come_in_the_order_of_the_inputs_with_their_names_frames_and_times(tmp_path):
    write_images([(32, 100), (100, 32), (32, 100)])
    clip = save_video(tmp_path / "clip.mp4", moving_frames(40))
    task = load("keypoints", "data.val_batch_size=8")
    found = taskzoo.predict(task, "in", clip, frames=[2, 36])
    assert found.names == ["00", "01", "02", "clip//2", "clip//34"]
    assert found.frames[2:] == [None, range(2, 34), range(34, 37)]
    assert found.seconds[4] == pytest.approx([3.4, 3.5, 3.6])
    assert [(len(each.points), len(each.curves)) for each in found] == [(n, n) for n in (1, 1, 1, 32, 3)]
    assert (found.columns["points"], found.units["points"]) == (list(task.keypoint_names), "px")
    with pytest.raises(UserError, match="00000.png: .*not a PNG"):
        taskzoo.predict(task, b"no image")


@pytest.mark.parametrize("size", [(77, 53), (20, 41), (64, 90), (200, 90)])
@pytest.mark.parametrize("dtype", [np.uint8, np.uint16, np.float32])
def test_predict_fits_frames_to_the_crop_as_validation_does(size, dtype):
    pixels = (noise(size) / 255).astype(dtype)[..., :1] if dtype == np.float32 else noise(size).astype(dtype)
    view = (
        [None, pixels, pixels[::-1]],
        geometry.place_box(np.array([0, 0, *size[::-1]]), (64, 96), 1),
        (64, 96),
    )
    tolerance = 1e-4 if cv2.getVersionMajor() > 4 else 0.04
    torch.testing.assert_close(fitted_input(*view), network_input(*view), atol=tolerance, rtol=0)
