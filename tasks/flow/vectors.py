"""Writes what PIV reports: each pair's vectors, and the mean of each run."""

import logging
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from taskzoo.core.outputs import OutputFolder
from taskzoo.datamodules.flow.batch import VECTOR_OUTPUTS, VECTOR_PICTURE, Floats
from taskzoo.datamodules.flow.frame_sequences import runs_of
from taskzoo.datamodules.flow.setups import Setup, read_mask
from taskzoo.errors import UserError
from taskzoo.io.kinds import some
from taskzoo.measures.vectors import Marks, Scale, VectorField, mean_field, vector_field
from taskzoo.tasks.flow.plots import draw_vectors
from taskzoo.tasks.flow.vector_files import read_vectors, speed_attributes, write_netcdf, write_table

log = logging.getLogger(__name__)

#: A pair's name, the rows and columns of its vectors, and whether most of them are flagged.
Record = tuple[str, tuple[int, int], bool]


class VectorSettings(NamedTuple):
    """The task's `output_formats`, `vector_step`, `outlier_threshold` and `min_correlation`."""

    formats: Sequence[str] = ()
    step: int = 8
    threshold: float | None = 2.0
    min_correlation: float | None = 0.25

    def formats_for(self, setups: Mapping[str, Setup]) -> list[str]:
        """Return the formats to write vectors in. If none is named, a scale or a mask asks for all."""
        is_piv = any(each.scale.is_stated or each.mask for each in setups.values())
        return [name for name in VECTOR_OUTPUTS if name in self.formats or (is_piv and not self.formats)]

    def idle_arguments(self, setups: Mapping[str, Setup]) -> dict[str, str]:
        if setups and self.formats_for(setups):
            return {}
        keys = ["vector_step", "outlier_threshold", "min_correlation"]
        if setups:
            return dict.fromkeys(keys, "No vectors are written. Add 'task.output_formats=[netcdf,openpiv]'.")
        keys += ["output_formats"] * (set(self.formats) != {"netcdf"})
        return dict.fromkeys(keys, "NetCDF fields give winds as NetCDF, on their own grid. Leave it out.")


class VectorWriter:
    """`setups` has an entry for each pair of images, by its name."""

    def __init__(self, folder: OutputFolder, settings: VectorSettings, setups: Mapping[str, Setup]) -> None:
        self.folder = folder
        self.settings = settings
        self.setups = setups
        self.formats = settings.formats_for(setups)
        if not self.formats and any(each.scale.is_stated for each in setups.values()):
            raise UserError(
                "data.pixel_spacing and data.frame_interval have no effect on a .flo file, which is in pixels. "
                "Add 'task.output_formats=[flo,netcdf,openpiv]'."
            )
        self.means = _named_means(runs_of(list(setups))) if self.formats else {}

    @property
    def shared_files(self) -> tuple[str, ...]:
        return tuple(name for stem in self.means for name in self._files(stem).values())

    def mask_of(self, name: str) -> Marks | None:
        file = self.setups.get(name, Setup()).mask
        return read_mask(file) if file else None

    @property
    def needs_frames(self) -> bool:
        return bool(self.formats and self.settings.min_correlation)

    def add(
        self, name: str, flow: Floats, mask: Marks | None, frames: Sequence[Floats] | None
    ) -> Record | None:
        """Write the vectors of 2 x H x W flow, if any are asked for. `frames` are grey."""
        if not self.formats:
            return None
        scale = self.setups.get(name, Setup()).scale
        _, step, threshold, min_correlation = self.settings
        field = vector_field(flow, scale, step, mask, threshold, frames, min_correlation or 0)
        self._write(name, field, scale, {})
        return name, (len(field.y), len(field.x)), bool(field.flags.sum() > (~field.mask).sum() / 2)

    def finish(self, records: Sequence[Record]) -> None:
        """Average the pairs' own files, in the order of their names.

        A mean then depends on neither batches, ranks nor a stop, and thousands of pairs take the memory of one.
        """
        shapes = {name: shape for name, shape, _ in records}
        if failed := [name for name, _, is_mostly_flagged in records if is_mostly_flagged]:
            log.warning(
                "Most vectors are flagged in %d pair(s): %s. They may have few particles, be no pairs, or move "
                "further than the model reaches (model.reach, or the first of model.windows).",
                len(failed),
                some(failed),
            )
        for stem, run in self.means.items():
            names = [name for name in run if name in shapes]
            if len(names) < 2:  # the others were skipped
                continue
            if len({shapes[name] for name in names}) > 1:
                log.warning("There is no %s, since the pairs from %s on are not of one size.", stem, run[0])
                continue
            files = (self.folder.root / self._files(name)[self.formats[0]] for name in names)
            mean = mean_field(read_vectors(file, shapes[names[0]]) for file in files)
            scale = self.setups[names[0]].scale
            more: dict[str, Any] = {
                f"{axis}_std": (values, speed_attributes(f"standard deviation of {axis}", scale))
                for axis, values in zip("uv", mean.deviation, strict=True)
            }
            counted = {"long_name": "how many vectors were averaged", "units": "1"}
            more["valid_pairs"] = mean.valid_pairs, counted
            self._write(stem, mean.field, scale, more)
            log.info("Averaged %d pairs, %s to %s, into %s.*.", len(names), names[0], names[-1], stem)

    def _files(self, stem: str) -> dict[str, str]:
        files = {name: VECTOR_OUTPUTS[name].format(stem) for name in self.formats}
        options = self.folder.options
        return files | (
            {"picture": options.image_name(VECTOR_PICTURE.format(stem))} if options.overlay else {}
        )

    def _write(self, stem: str, field: VectorField, scale: Scale, more: Mapping[str, Any]) -> None:
        for kind, name in self._files(stem).items():
            if kind == "netcdf":
                write_netcdf(self.folder.path(name), field, scale, more)
            else:
                (write_table if kind == "openpiv" else draw_vectors)(self.folder.path(name), field, scale)


def _named_means(runs: Sequence[Sequence[str]]) -> dict[str, Sequence[str]]:
    """Name the mean of each run of several pairs: `mean` where its folder has no other, else after its first pair."""
    several = [run for run in runs if len(run) > 1]
    plain = ["".join(run[0].rpartition("/")[:2]) + "mean" for run in several]
    uses = Counter([*plain, *(name for run in runs for name in run)])
    return {
        stem if uses[stem] == 1 else f"{run[0]}_mean": run for stem, run in zip(plain, several, strict=True)
    }
