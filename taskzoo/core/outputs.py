"""What `predict` is asked to write, where it writes, and the object that writes there."""

import contextlib
import os
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

from taskzoo.errors import DataError, UserError, check_choice, check_within

OUTPUT_FORMATS = ("png", "jpg", "webp", "tiff")
MAX_FRAME = 10**9
WORST_CRF = 51


@dataclass(frozen=True)
class PredictOptions:
    """The keys of `predict` that say which frames it takes and what it writes.

    Args:
        frames: the first and the last frame of each video, counted from 0. None is all.
        frame_step: takes every so many of those.
        overlay: whether results are also drawn, as pictures or as a labelled video.
        output_format: that of the images. `auto` is PNG, or TIFF where the input needs it.
        video_quality: from 0 to 100, which loses nothing in compression. At 67 the loss is hard to see.
    """

    frames: Sequence[int] | None = None
    frame_step: int = 1
    overlay: bool = True
    output_format: str = "auto"
    video_quality: int = 67

    def __post_init__(self) -> None:
        if self.frames is not None and not (len(self.frames) == 2 and 0 <= self.frames[0] <= self.frames[1]):
            raise UserError(
                f"frames={list(self.frames)} must be the first and the last frame, counted from 0, as in "
                "'frames=[0,99]'."
            )
        check_within("frame_step", self.frame_step, 1, MAX_FRAME)
        check_choice("output_format", self.output_format, ("auto", *OUTPUT_FORMATS))
        check_within("video_quality", self.video_quality, 0, 100)

    def frames_of(self, video: Path, count: int) -> range:
        """Return the chosen frames of a video that has `count`."""
        first, last = self.frames or (0, count)
        if first >= count:
            raise DataError(
                f"{video}: it has {count:,} frames, counted from 0, so none of frames=[{first},{last}]. Lower them."
            )
        return range(first, min(last + 1, count), self.frame_step)

    def image_name(self, usual: str) -> str:
        """Return an image's usual name with the suffix of `output_format`."""
        return usual if self.output_format == "auto" else f"{usual.rpartition('.')[0]}.{self.output_format}"

    @property
    def crf(self) -> int:
        """`video_quality` on x264's scale."""
        return round(WORST_CRF * (1 - self.video_quality / 100))


class OutputFolder:
    """Hands out paths for new files, and never one that would destroy an input or an earlier result."""

    def __init__(
        self,
        root: Path,
        overwrite: bool = False,
        inputs: Iterable[Path] = (),
        options: PredictOptions | None = None,
    ) -> None:
        self.root = root
        self.options = options or PredictOptions()
        self.overwrite = overwrite
        #: Says whether a file is just as an earlier command of this kind left it, and so may be written again.
        self.is_replaceable: Callable[[str], bool] = lambda relative: False
        #: Is told each path before it is handed out.
        self.on_claim: Callable[[str], None] = lambda relative: None
        self.advice = "Choose another folder, or add overwrite=true."
        self._inputs = {file.resolve() for file in inputs}
        self._handed_out: set[str] = set()
        self._recordings: dict[int, list[str]] = {}  # by thread
        self._last_recording: list[str] = []

    def check(self, relative: str) -> None:
        """Refuse a path that may not be written."""
        path = self.root / relative
        if not os.path.lexists(path):
            return
        if path.resolve() in self._inputs:
            raise UserError(f"output: {path} is one of the inputs. Choose another output folder.")
        if relative in self._handed_out:
            raise UserError(f"output: two results would both be saved as {path}. Rename one of their inputs.")
        if not (self.overwrite or self.is_replaceable(relative)):
            raise UserError(f"output: {path} exists. {self.advice}")

    def path(self, relative: str) -> Path:
        """Return `relative` inside the folder, with its parents made."""
        self.check(relative)
        path = self.root / relative
        path.parent.mkdir(parents=True, exist_ok=True)
        self._handed_out.add(relative)
        self.on_claim(relative)
        # A writer may call this from threads of its own.
        self._recordings.get(threading.get_ident(), self._last_recording).append(relative)
        return path

    @contextlib.contextmanager
    def recording(self, files: list[str]) -> Iterator[None]:
        """Add to `files` what this thread is handed meanwhile."""
        self._recordings[threading.get_ident()] = self._last_recording = files
        try:
            yield
        finally:
            del self._recordings[threading.get_ident()]


class Writer:
    """Writes a task's natural files. Every rank has one."""

    #: Files that `finish` writes; they are checked before any work is done.
    shared_files: ClassVar[tuple[str, ...]] = ()
    #: Whether several threads may call `add` at once, while the network runs. A video's frames still come in order.
    is_thread_safe: ClassVar[bool] = False

    def __init__(self, folder: OutputFolder) -> None:
        self.folder = folder

    def options_in_use(self, has_stills: bool, has_videos: bool) -> set[str]:
        """Return which of `overlay`, `output_format` and `video_quality` it follows. The others are refused."""
        return set()

    def needed(self, batch: Any, prediction: Any) -> tuple[Any, Any]:
        """Return both without the tensors that `add` does not read, which then stay on the device."""
        return batch, prediction

    def add(self, batch: Any, prediction: Any) -> Sequence[Any] | None:
        """Write each sample's own files. Return one small record per sample if `finish` needs any.

        Make records of plain values and tensors. `resume=auto` cannot read others back, and repeats their samples.
        """
        raise NotImplementedError

    def finish_video(self, name: str, records: list[Any]) -> Any:
        """Close an input whose frames have all been added. Return one record for theirs, or None."""
        return records or None

    def discard_videos(self) -> None:
        """Remove what was written of videos that will not be finished."""

    def finish(self, records: list[Any]) -> None:
        """Write the shared files from all ranks' records, which come in input order. Rank zero only."""
