"""`infer` never makes the host wait, and only what is written comes back. A simulated GPU is not a GPU."""

from pathlib import Path

import pytest
import torch
from torch import nn
from torch.nn import functional

from taskzoo.core.outputs import OutputFolder
from taskzoo.core.pipeline import HostCopy
from taskzoo.datamodules.flow import FlowData
from taskzoo.datamodules.keypoints import KeypointData, framing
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
