"""What each task's `predict` delivers with a network that takes no time: python -m benchmarks.pipeline [--video FILE]

It times the listing, the loader, Lightning's loop, the task's own work, the writer and the journal. The images are
the video's first frames, as PNG files.
"""

import argparse
import functools
import itertools
import logging
import os
import sys
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from pytorch_lightning import Trainer
from torch import Tensor, nn
from torch.nn import functional

from taskzoo.commands.predict import WriteOutputs
from taskzoo.core.data import AnyData
from taskzoo.core.outputs import OutputFolder, PredictOptions, Writer
from taskzoo.core.task import AnyTask, Task
from taskzoo.datamodules.demo import photos
from taskzoo.datamodules.diffusion import DiffusionData
from taskzoo.datamodules.flow import FlowData
from taskzoo.datamodules.inversion import InversionData
from taskzoo.datamodules.keypoints import KeypointData
from taskzoo.datamodules.sr import SuperResolutionData
from taskzoo.engine.fast.predictor import FastPaths, Predictor
from taskzoo.engine.hardware import tune_for_inference
from taskzoo.engine.run import console
from taskzoo.engine.run.journal import Journal
from taskzoo.engine.run.journal_review import Earlier
from taskzoo.engine.spinning import limit_spinning
from taskzoo.io.images import read_image, read_pixels, write_pixels
from taskzoo.io.video import read_frames, write_video
from taskzoo.io.video.opening import opened
from taskzoo.tasks.diffusion.conditions import Condition
from taskzoo.tasks.diffusion.writer import Generated, SampleWriter
from taskzoo.tasks.flow import OpticalFlow
from taskzoo.tasks.inversion.results import Reconstruction
from taskzoo.tasks.inversion.writer import InversionWriter
from taskzoo.tasks.keypoints import Keypoints
from taskzoo.tasks.sr import SuperResolution

IMAGES = 48
#: The tasks that write a picture for each frame get only so many.
FEW_FRAMES = (0, 95)
#: As for a mouse under `experiment=keypoints_few_labels`.
KEYPOINTS = [f"point_{number}" for number in range(17)]
SIDE = 256


class SameHeatmaps(nn.Module):
    heatmap_strides = (4,)

    def __init__(self) -> None:
        super().__init__()
        places = torch.linspace(8, SIDE / 4 - 8, len(KEYPOINTS))
        bells = torch.exp(-((torch.arange(SIDE // 4) - places[:, None]) ** 2) / 3).clamp(min=1e-3)
        self.maps = bells[:, :, None] * bells[:, None]

    def forward(self, image: Tensor) -> Tensor:
        return self.maps.expand(len(image), -1, -1, -1)


class RepeatedPixels(nn.Module):
    """Unlike a constant, its answer is as hard to compress as a photo."""

    def forward(self, image: Tensor) -> Tensor:
        enlarged: Tensor = functional.interpolate(image, scale_factor=2)
        return enlarged


class ColoursAsFlow(nn.Module):
    def forward(self, first: Tensor, second: Tensor) -> Tensor:
        return first[:, :2]


class Echo(Task[Any, Any]):
    """Stands in for inversion and diffusion, whose whole `infer` is networks. It answers with the input."""

    def __init__(self, answer: Callable[[Tensor], Any], writer: Callable[[OutputFolder], Writer]) -> None:
        super().__init__(nn.Identity())
        self.answer = answer
        self.make_writer = writer

    def infer(self, batch: Any) -> Any:
        return self.answer(batch.image)

    def writer(self, folder: OutputFolder) -> Writer:
        return self.make_writer(folder)


def build(name: str, **loader: Any) -> tuple[AnyTask, AnyData]:
    if name == "keypoints":
        task = Keypoints(SameHeatmaps(), keypoint_names=KEYPOINTS, framing="fit", targets={"dot_sd": 1.25})
        return task, KeypointData(keypoint_names=KEYPOINTS, framing="fit", crop_size=SIDE, **loader)
    if name == "sr":
        return SuperResolution(RepeatedPixels()), SuperResolutionData(**loader)
    if name == "flow":
        return OpticalFlow(ColoursAsFlow()), FlowData(**loader)
    if name == "inversion":
        echo = Echo(
            lambda image: Reconstruction(image, torch.zeros(len(image), 14, 512), image), InversionWriter
        )
        return echo, InversionData(image_size=SIDE, **loader)
    echo = Echo(
        lambda image: Generated((image + 1) / 2, [""] * len(image)),
        lambda folder: SampleWriter(folder, Condition()),
    )
    return echo, DiffusionData(image_size=SIDE, channels=3, **loader)


def predict(name: str, source: Path, options: PredictOptions, **loader: Any) -> int:
    """Return how many images or frames were predicted."""
    task, data = build(name, **loader)
    data.predict_options = options
    data.prepare_predicting([source])
    items = data.items["predict"]
    with tempfile.TemporaryDirectory() as output:
        writer = task.writer(OutputFolder(Path(output), options=options))
        writing = WriteOutputs(
            Predictor(task, FastPaths()), writer, data, Journal(Path(output), {}, items), Earlier()
        )
        quiet: dict[str, Any] = {"logger": False, "enable_progress_bar": False, "enable_checkpointing": False}
        with writing.queue:
            Trainer(accelerator="cpu", callbacks=[writing], inference_mode=False, **quiet).predict(
                task, datamodule=data, return_predictions=False
            )
    return sum(map(len, data.streamed.values())) or len(items)


def decode_only(video: Path) -> int:
    with opened(video) as (container, stream):
        return sum(1 for _ in container.decode(stream))


def cases(video: Path, images: Path, **loader: Any) -> Iterator[tuple[str, Callable[[], int]]]:
    def case(name: str, source: Path, **options: Any) -> tuple[str, Callable[[], int]]:
        title = f"{name}, {'video' if source == video else 'images'}"
        title += ", overlay=false" if "overlay" in options else ""
        return title, functools.partial(predict, name, source, PredictOptions(**options), **loader)

    yield "bare decoding, video, without the conversion to RGB", lambda: decode_only(video)
    yield "bare decoding, video", lambda: sum(1 for _ in read_frames(video))
    yield case("keypoints", video, overlay=False)
    yield case("keypoints", video)
    yield case("flow", video, frames=FEW_FRAMES, overlay=False)
    yield case("flow", video, frames=FEW_FRAMES)
    yield case("sr", video, frames=FEW_FRAMES)
    yield "bare decoding, images", lambda: sum(1 for _ in map(read_image, images.iterdir()))
    yield case("keypoints", images, overlay=False)
    for name in ("keypoints", "flow", "sr", "inversion", "diffusion"):
        yield case(name, images)


def write_panning_video(file: Path) -> Path:
    photo = read_pixels(photos.photo_files(photos.TRAIN)[0])
    lefts = (abs(number % 200 - 100) for number in range(1000))
    write_video(file, (photo[:400, left : left + 400] for left in lefts))
    return file


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--video", type=Path, help="by default, a pan over a bundled photo")
    parser.add_argument("--batch-size", type=int, default=16, help="data.val_batch_size")
    parser.add_argument("--only", default="", help="run the rows whose titles hold this, and bare decoding")
    parser.add_argument("--repeats", type=int, default=3, help="the quickest counts")
    arguments = parser.parse_args()
    before = dict(os.environ)
    limit_spinning()
    if os.environ != before:  # the commands choose this before torch is imported, which reads it once
        os.execv(sys.executable, sys.orig_argv)
    tune_for_inference("cpu")
    console.silence_libraries()
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")
    with tempfile.TemporaryDirectory() as folder:
        video = arguments.video or write_panning_video(Path(folder, "pan.mp4"))
        for number, pixels in enumerate(itertools.islice(read_frames(video), IMAGES)):
            write_pixels(Path(folder, "images", f"{number:03d}.png"), pixels)
        print(f"{pixels.shape[1]} x {pixels.shape[0]} px, in batches of {arguments.batch_size}\n")
        print("| Case | Per second | ms of CPU each | Share of bare decoding's rate |\n|---|---|---|---|")
        bare = 1.0
        loader = {"val_batch_size": arguments.batch_size, "num_workers": "auto"}
        for title, run in cases(video, Path(folder, "images"), **loader):
            if (is_bare := title.startswith("bare")) or arguments.only in title:
                rate, cpu = max(timed(run) for _ in range(arguments.repeats))
                bare = rate if is_bare else bare
                print(
                    f"| {title} | {rate:,.0f} | {cpu:.2f} | {'' if is_bare else f'{rate / bare:.0%}'} |",
                    flush=True,
                )


def timed(run: Callable[[], int]) -> tuple[float, float]:
    """Return the samples a second, and the milliseconds of CPU for each in all threads."""
    wall, cpu = time.perf_counter(), time.process_time()
    count = run()
    return count / (time.perf_counter() - wall), 1000 * (time.process_time() - cpu) / count


if __name__ == "__main__":
    main()
