"""`predict` enlarges a video frame by frame, and keeps its timing and sound."""

import av
import numpy as np
import pytest
import torch
from spandrel.architectures.Compact import Compact

import taskzoo
from taskzoo.datamodules.sr.inputs import named_inputs
from taskzoo.io.images import write_pixels
from tests.videos import moving_frames, save_video


@pytest.fixture
def weights(tmp_path):
    """Compact adds to a nearest-neighbour enlargement, so with these weights it brightens that by 20 levels."""
    state = {key: 0 * value for key, value in Compact(num_feat=2, num_conv=1, upscale=2).state_dict().items()}
    state["body.4.bias"] += 20 / 255
    torch.save(state, tmp_path / "brighter.pth")
    return tmp_path / "brighter.pth"


def contents(video):
    with av.open(str(video)) as container:
        frames = [(frame.time, frame.to_ndarray(format="rgb24")) for frame in container.decode(video=0)]
    with av.open(str(video)) as container:
        sound = [bytes(packet) for packet in container.demux(audio=0)]
    return [time for time, _ in frames], np.stack([pixels for _, pixels in frames]).astype(int), sound


def test_a_video_keeps_its_times_and_sound(weights, cli, tmp_path):
    clip = save_video(tmp_path / "clip.mov", moving_frames(6), ticks=[0, 1, 2, 5, 6, 7], sound="aac")
    write_pixels(photo := tmp_path / "photo.png", moving_frames(1)[0])
    command = ["predict", f"weights={weights}", f"input=[{clip},{photo}]", f"output={tmp_path / 'out'}"]
    cli.run(*command, "task.tile=24", "task.tile_overlap=4", "data.val_batch_size=2")
    times, frames, sound = contents(written := tmp_path / "out" / "clip.mp4")
    source_times, source_frames, source_sound = contents(clip)
    assert times == pytest.approx(source_times)
    assert sound == source_sound
    assert np.abs(frames - 20 - source_frames.repeat(2, 1).repeat(2, 2)).mean((1, 2, 3)).max() < 3
    assert (tmp_path / "out" / "photo.png").is_file()
    before = written.stat().st_mtime_ns
    cli.run(*command, "task.tile=24", "task.tile_overlap=4", "resume=auto")
    assert written.stat().st_mtime_ns == before


def test_frames_are_enlarged_only_as_they_are_taken(weights, tmp_path):
    task = taskzoo.load_task(weights)
    calls = []
    task.model.register_forward_hook(lambda *_: calls.append(torch.is_grad_enabled()))
    (videos,) = taskzoo.predict(task, save_video(tmp_path / "clip.mp4", moving_frames(5)))
    first = next(videos.frames[0])
    assert (first.shape, first.dtype, calls) == ((3, 64, 96), torch.uint8, [False])
    assert len(list(videos.frames[0])) == 4


def test_a_folders_videos_count_only_without_images(tmp_path, caplog):
    (tmp_path / "a.mp4").touch()
    assert named_inputs([tmp_path]) == [("a", tmp_path / "a.mp4")]
    write_pixels(tmp_path / "a.png", moving_frames(1)[0])
    assert named_inputs([tmp_path]) == [("a", tmp_path / "a.png")]
    assert "a.mp4" in caplog.text
