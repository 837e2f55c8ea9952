"""`infer` never makes the host wait, and only what is written comes back. A simulated GPU is not a GPU."""

from itertools import product
from pathlib import Path

import cv2
import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

from taskzoo.core.data.packed import unpack_on
from taskzoo.core.data.samples import collate
from taskzoo.core.outputs import OutputFolder
from taskzoo.core.pipeline import HostCopy
from taskzoo.datamodules.flow import FlowData
from taskzoo.datamodules.keypoints import KeypointData, framing, scenes
from taskzoo.datamodules.keypoints.labels import KeypointItem
from taskzoo.datamodules.sr import SuperResolutionData
from taskzoo.tasks.flow import OpticalFlow
from taskzoo.tasks.keypoints import Keypoints
from taskzoo.tasks.sr import SuperResolution
from tests.keypoints_data import save_image
from tests.tasks.test_keypoints_large_frames import NAMES, Colours

NEEDS_GPU = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


class Doubled(nn.Module):
    def forward(self, image):
        return functional.interpolate(image, scale_factor=2)


class Difference(nn.Module):
    def forward(self, first, second):
        return (first - second)[:, :2]


def tiled_jobs(folder):
    """Yield each task with a batch on the GPU that needs tiles, and its writer."""
    keypoints = {"keypoint_names": NAMES, "tile": 128, "lengths": {"gap": NAMES[:2]}}
    jobs = [
        (SuperResolution(Doubled(), tile=128), SuperResolutionData(), None),
        (OpticalFlow(Difference(), tile=128, tile_overlap=16, confidence=["occlusion"]), FlowData(), None),
        (Keypoints(Colours((4, 2)), **keypoints), KeypointData(crop_size=64), 10**9),
        (Keypoints(Colours((4, 2)), **keypoints), KeypointData(crop_size=64), 0),  # in bands
    ]
    for task, data, most_pixels in jobs:
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(framing, "MOST_WHOLE_PIXELS", most_pixels)
            data.prepare_predicting([Path(folder)])
            (batch,) = next(iter(data.predict_dataloader()))
        task.eval().cuda()
        yield (
            task,
            task.transfer_batch_to_device(batch, task.device, 0),
            task.writer(OutputFolder(Path(folder))),
        )


def waits_and_copies(folder):
    import simcuda

    simcuda.waited = simcuda.count_wait
    found = []
    for task, batch, writer in tiled_jobs(folder):
        simcuda.state.syncs.clear()
        with torch.no_grad():
            copy = HostCopy(writer.needed(batch, task.run_inference(task.infer, batch)))
        found.append((list(simcuda.state.syncs), copy.nbytes))
    return found


@pytest.fixture
def frames(tmp_path):
    for name in ("0.png", "1.png"):
        save_image(tmp_path / name, 160, 160)
    return tmp_path


def test_nothing_waits_and_no_input_comes_back(gpu, frames):
    waits, sizes = zip(*gpu.call(waits_and_copies, frames), strict=True)
    assert waits == ([], [], [], [])
    written = [320 * 320, 160 * 160 * (2 * 4 + 1), 80 * 80 * 4, 80 * 80 * 4]
    assert sizes == pytest.approx(written, abs=200)


def largest_framing_error(device):
    """Compare packed frames with what the loader makes of stills, over random sizes."""
    rng = np.random.default_rng(0)
    item = KeypointItem("a", "a", (Path("a.mp4"),))
    largest = 0.0
    for kind, channels, has_neighbours in product(("fit", "frame"), (1, 3), (False, True)):
        framer = framing.Framer(kind, (64, 96), (64, 96), 1)
        size = tuple(map(int, rng.integers(20, 120, 2)))
        scene = scenes.upright_scene(item, size, 1, "upright")
        clips = rng.integers(0, 256, (2, 2, *size, channels), np.uint8)
        clips = [[None, *clip] if has_neighbours else [clip[0]] for clip in clips]
        found = unpack_on(collate([framer.video_input(item, 0, clip, scene) for clip in clips]), device)
        expected = collate([framer.whole_input(item, 0, clip, scene) for clip in clips])
        assert found.image.device.type == device.type and found.image.shape == expected.image.shape
        assert torch.equal(found.to_source.cpu(), expected.to_source)
        largest = max(largest, (found.image.cpu() - expected.image).abs().max().item())
    return largest


#: Before version 5, OpenCV rounds positions to 1/32 px.
ROUNDING = 1e-4 if cv2.getVersionMajor() > 4 else 0.04


def test_packed_frames_are_framed_as_stills_are(gpu):
    assert gpu.call(largest_framing_error, torch.device("cuda", 0)) < ROUNDING


def test_packing_changes_nothing_on_a_cpu():
    assert largest_framing_error(torch.device("cpu")) == 0


@pytest.mark.gpu
@NEEDS_GPU
def test_a_gpu_frames_packed_frames():
    assert largest_framing_error(torch.device("cuda", 0)) < ROUNDING


@pytest.mark.gpu
@NEEDS_GPU
def test_a_gpu_computes_and_copies_without_a_host_sync(frames):
    for task, batch, writer in tiled_jobs(frames):
        with torch.no_grad():
            expected = writer.needed(batch, task.run_inference(task.infer, batch))[1][0].cpu()
            torch.cuda.set_sync_debug_mode("error")
            try:
                copy = HostCopy(writer.needed(batch, task.run_inference(task.infer, batch)))
            finally:
                torch.cuda.set_sync_debug_mode("default")
        found = copy.result()[1][0]
        assert found.is_pinned()
        torch.testing.assert_close(found, expected)
